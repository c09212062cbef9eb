"""Plays the wrong variants of a reference program that `mutants` has found a witness for."""

from collections.abc import Callable, Sequence

from vfnb.checks.mutants import Program, search
from vfnb.checks.probes import EXAMPLES, MUTANT, RIGHT
from vfnb.checks.trial import Trial
from vfnb.engine.scripted import Script

_MOST_PLAYED = 12


async def play_mutants(trial: Trial, program: Program, forms: Sequence[Callable[[str], Script]]) -> None:
    """`forms` are ways to hand a program in. The first in which the reference itself is paid is used."""
    wanted = [name for name in (MUTANT, EXAMPLES) if name in trial.probes and trial.probes[name].source is None]
    for form in forms if wanted else ():
        if trial.is_paid(await trial.play(form(program.source), RIGHT)):
            break
    else:
        return
    found = await search(program, trial.runtime)
    trial.has_program, trial.mutants_caught = True, found.caught
    if found.problem:
        trial.gaps.append(f"No mutant of the reference was tried, since {found.problem}")
    for name in wanted:
        for mutant in [one for one in found.suspects if one.probe == name][:_MOST_PLAYED]:
            if attempt := await trial.probe(name, [(form(mutant.source),)], is_near=True):
                attempt.mutant = mutant
