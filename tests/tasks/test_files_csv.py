import codecs
import csv
import gzip
import io
import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vfnb as vf

TABLE = [
    ["question", "Best Answer"],
    ['Café “crème”, or "tea"?', "007"],
    ["Two\nlines; here", "NA"],
    ["  A thousand €", "1e3"],
    ["Half", "1/2"],
]
ROWS = [dict(zip(TABLE[0], row, strict=True)) for row in TABLE[1:]]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": 'It\'s "hi",\nyes?'}]


def written(table, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows(table)
    return out.getvalue()


def keys(tasks):
    return [task.key for task in tasks]


@pytest.fixture
def read(tmp_path):
    def read(content, name="tasks.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return vf.Taskset.from_file(tmp_path / name, **options)

    return read


CLEAN = written(TABLE)
SEMICOLONS = written(TABLE, delimiter=";")
SAVED_AS = {
    "clean": CLEAN,
    "bom": codecs.BOM_UTF8 + CLEAN.encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "big-endian utf-16": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "doubled cr": CLEAN.replace("\n", "\r\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "semicolons": SEMICOLONS,
    "tabs": written(TABLE, delimiter="\t"),
    "bars": written(TABLE, delimiter="|"),
    "all quoted": written(TABLE, quoting=csv.QUOTE_ALL),
    "sep line": "sep=~\n" + written(TABLE, delimiter="~"),
    "title": "Quiz night\n" + CLEAN,
    "padded title": "Quiz night,\n,\n" + CLEAN,
    "title with a comma": "Quiz, 2024\n\n" + CLEAN,
    "title with commas over semicolons": "Quiz, May, 2024\n" + SEMICOLONS,
    "title that is a column name": "Question\n" + CLEAN,
    "export details": "Exported:,2024-01-01\nBy:,me\n" + CLEAN,
    "comments": "# made by a, b and c\n" + CLEAN,
    "blank rows": written([[], TABLE[0], [], *TABLE[1:3], ["", " "], *TABLE[3:], [], ["", ""]]),
    "empty columns": written([["", *row, "", ""] for row in TABLE]),
    "other header case": written([[" QUESTION ", "best  answer"], *TABLE[1:]]),
    "other column order": written([row[::-1] for row in TABLE]),
    "pandas index": pd.DataFrame(ROWS).to_csv(),
    "code fence": f"```csv\n{CLEAN}```\n",
    "gzip": gzip.compress(CLEAN.encode()),
    "european excel": ("Quiz;\n;\n" + SEMICOLONS).replace("\n", "\r\n").encode("cp1252"),
}


@pytest.mark.filterwarnings("ignore:.*was read as cp1252")
@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_gives_the_same_tasks_however_it_was_saved(read, form):
    assert keys(read(SAVED_AS[form])) == keys(vf.Taskset.from_rows(ROWS))


@pytest.mark.parametrize(
    ("prompt", "encoding"),
    [
        ("Un café très fort", "cp1252"),
        ("Привет мир", "cp1251"),
        ("Gdzie był mały", "cp1250"),
        ("Καλημέρα κόσμε", "cp1253"),
        ("こんにちは世界", "cp932"),
        ("中国的首都是哪里", "gb18030"),
    ],
)
def test_a_guessed_code_page_is_shown_unless_it_is_named(read, prompt, encoding):
    data = f"question\n{prompt}\n".encode(encoding)
    with pytest.warns(vf.VfnbWarning, match=f'tasks.csv is not Unicode, and was read as {encoding}: "{prompt}"'):
        assert read(data)[0].prompt == prompt
    assert read(data, encoding=encoding)[0].prompt == prompt


@pytest.mark.parametrize(
    "data",
    ["question\ncafé\n".encode() + "thé vert\n".encode("cp1252"), "question\nUn café fort\n".encode("mac_roman")],
)
def test_text_that_no_known_code_page_reads_rightly_never_passes_in_silence(read, data):
    with pytest.warns(vf.VfnbWarning, match="is not Unicode.*encoding="):
        read(data)


@pytest.mark.parametrize(
    "prompt",
    ["<meta charset=windows-1251> café", "<meta charset=utf-16>!", "<meta charset=cp1251>", "\x1b[31mré\x01\x02"],
)
def test_what_a_prompt_says_does_not_choose_the_encoding(read, prompt):
    assert read(f"question\n{prompt}\n")[0].prompt == prompt


def test_an_accent_far_into_a_file_is_seen(read):
    assert read("question\n" + "plain words\n" * 20_000 + "café\n")[-1].prompt == "café"


def test_values_stay_as_typed(read):
    assert [task.best_answer for task in read(CLEAN)] == ["007", "NA", "1e3", "1/2"]
    assert read("question,answer\nWhy?,\n")[0].answer == ""


@pytest.mark.parametrize("above", ["", "Reviews\n", "Reviews, 2024\n\n", "Exported:,today\n", "# a, b, c\n"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_header_is_found_without_a_known_column_name(read, above, delimiter):
    table = [["text", "kind", "note"], ["Good,\nreally", "remark", ""], ["Why?", "question", "has an answer"]]
    tasks = read(above + written(table, delimiter=delimiter), prompt="text")
    assert [task.prompt for task in tasks] == ["Good,\nreally", "Why?"]


@pytest.mark.parametrize("lines", [["a; b", "c; d"], ["Well, why?", "How?"], ["question", "x"]])
def test_a_single_column_is_not_split(read, lines):
    assert [task.prompt for task in read("\n".join(["prompt", *lines]))] == lines


def test_a_space_after_each_delimiter_is_layout(read):
    task = read('answer, question\n4, "Two, plus two?"\n')[0]
    assert (task.prompt, task.answer) == ("Two, plus two?", "4")


def test_tsv_without_quoting_keeps_its_quotes(read):
    tasks = read('question\tanswer\n"Hi" in French?\tSalut\n', "tasks.tsv")
    assert tasks[0].prompt == '"Hi" in French?'


def test_row_labels_are_kept_as_index(read):
    assert [task["index"] for task in read(",question\nx,a\ny,b\n")] == ["x", "y"]


def test_options_settle_what_cannot_be_detected(read):
    text = 'a "broken title\nx~y\nquestion~answer\nПривет, мир?~да\n'
    tasks = read(text.encode("cp1251"), encoding="cp1251", delimiter="~", header_row=3)
    assert [(task.prompt, task.answer) for task in tasks] == [("Привет, мир?", "да")]


@pytest.mark.parametrize("above", ["", "Reviews\n", "Text\n", "Exported:,today\n", "By:,me\nOn:,2024\n\n"])
@pytest.mark.parametrize("header", ["Text:,Label", "Text,Label", "Text:,2024", "Text:,Label:"])
@pytest.mark.parametrize("prompt", ["text", "{Text}"])
def test_the_names_asked_for_tell_a_header_with_a_colon_from_a_title(read, above, header, prompt):
    tasks = read(f"{above}{header}\nGood,remark\nWhy,question\n", prompt=prompt)
    assert [task.prompt for task in tasks] == ["Good", "Why"]


@pytest.mark.parametrize("top", ["# id,text\n", "# made by a, b, c\nid,text\n"])
def test_a_comment_is_the_header_only_if_it_has_the_names_asked_for(read, top):
    assert [task.prompt for task in read(f"{top}a,Good\nb,Bad\n", prompt="text")] == ["Good", "Bad"]


def test_a_first_line_as_wide_as_the_table_is_its_header(read):
    tasks = read("Text:,Label\nGood,yes\nBad,no\n", prompt=lambda row: row["Text:"])
    assert [(task.prompt, task.label) for task in tasks] == [("Good", "yes"), ("Bad", "no")]


@pytest.mark.parametrize("column", ["messages", "Prompt"])
@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_cell_may_hold_chat_messages(read, column, spell):
    assert keys(read(written([[column], [spell(CHAT)]]))) == keys(vf.Taskset.from_rows([CHAT]))


def test_a_long_cell_is_read_and_the_csv_limit_is_restored(read):
    before = csv.field_size_limit()
    assert len(read("prompt\n" + "x" * 1_000_000)[0].prompt) == 1_000_000
    with pytest.raises(vf.ConfigError):
        read('prompt\n"open')
    assert csv.field_size_limit() == before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('question,answer\n"a\nb",1\nWell, why?,2\n', "line 4: it has 3 cells.* in quotes"),
        ("question,answer\na,1\nb\nc,3\n", "line 3: it has 1 cell, but the header on line 1 has 2"),
        ("question,answer,note\na,1,\nWell, why?,2,\n", "line 3: it has 4 cells"),
        ("sep=;\nquestion;answer\na;1;2\n", "line 3: it has 3 cells"),
        ("text,label\nWell, why?,1\nb,2\nc,3\n", "line 2: it has 3 cells"),
        ('question,answer\na,1\n"b,2\nc,3\n', "line 3: a quote is not closed"),
        ('question,answer\n"b,2\n"c, d",3\n', "line 2: a quote is not closed"),
        ('question\tanswer\n"b\t2\nc\t3\n', "line 2: a quote is not closed"),
        ("question,answer,Answer \na,1,2\n", "line 1: two columns of the header have the same name"),
        ("question,,answer\na,,1\nb,x,2\n", "line 3: 'x' is in column 2, which has no name"),
        ("question,answer\na,1\nquestion,answer\nb,2\n", "line 3: the header appears again"),
        ("question,answer\na,1\nb,2\nTotal,3\n", "line 4: it is the total"),
        ("question,answer\n,kg\na,1\nb,2\n", "line 2: .* units"),
        ('messages\n"[{""role"": ""user"","\n', "line 2: the 'messages' cell is not valid JSON"),
        ("question,answer\n", "no rows"),
        ("\n \n", "no header"),
        ("question\na\0\n", "line 2: it holds a NUL"),
        ("question\nab\n".encode("utf-16")[:-1], "it is not utf-16"),
    ],
)
def test_a_broken_table_names_the_file_line_and_cause(read, content, message):
    with pytest.raises(vf.ConfigError, match=rf"tasks\.csv.*{message}"):
        read(content)


def test_a_task_called_total_is_a_task(read):
    assert len(read("question,answer\nOne,3\nFive,4\nTotal,5\n")) == 3


cells = st.text('ab1é ,;\t|"\n#:', max_size=8)


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(
    rows=st.lists(st.tuples(cells.filter(str.strip), cells), min_size=1, max_size=5),
    prompt=st.sampled_from(["question", "text"]),
    delimiter=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    newline=st.sampled_from(["\n", "\r\n"]),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, rows, prompt, delimiter, encoding, newline):
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    path.write_text(written([(prompt, "gold"), *rows], delimiter=delimiter), encoding=encoding, newline=newline)
    assert [(task.prompt, task.gold) for task in vf.Taskset.from_file(path, prompt=prompt)] == rows
