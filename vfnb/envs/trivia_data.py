"""Short factual questions, each with its accepted one-word answers, and the wrong answers that a reply may offer."""

QUESTIONS: list[tuple[str, list[str]]] = [
    ("What is the capital of France?", ["Paris"]),
    ("What color is a ripe banana?", ["yellow"]),
    ("Which animal is the tallest?", ["giraffe", "giraffes"]),
    ("What is the capital of Egypt?", ["Cairo"]),
    ("Which ocean is the largest?", ["Pacific"]),
    ("What color is snow?", ["white"]),
    ("How many legs does a spider have?", ["eight", "8"]),
    ("What is a baby cat called?", ["kitten", "kittens"]),
    ("What is the capital of Japan?", ["Tokyo"]),
    ("What color is grass?", ["green"]),
    ("Which insect makes honey?", ["bee", "bees", "honeybee", "honeybees"]),
    ("Which planet is closest to the Sun?", ["Mercury"]),
    ("What is the capital of Canada?", ["Ottawa"]),
    ("What color is coal?", ["black"]),
    ("What is the opposite of hot?", ["cold"]),
    ("Which planet is the largest in the solar system?", ["Jupiter"]),
    ("What is the capital of Australia?", ["Canberra"]),
    ("What color is a ripe strawberry?", ["red"]),
    ("Which land animal is the fastest?", ["cheetah", "cheetahs"]),
    ("How many days are in a week?", ["seven", "7"]),
    ("What is the capital of Spain?", ["Madrid"]),
    ("Which language is spoken in Brazil?", ["Portuguese"]),
    ("Which animal says moo?", ["cow", "cows", "cattle"]),
    ("Which month comes after March?", ["April"]),
]

KINDS = [
    # Capitals, and other large cities of the countries that are asked about.
    "Paris Cairo Tokyo Ottawa Canberra Madrid Lyon Marseille Toulouse Bordeaux Lille Nantes Strasbourg Versailles "
    "Cannes Alexandria Giza Luxor Aswan Memphis Osaka Kyoto Yokohama Nagoya Sapporo Kobe Hiroshima Nara Toronto "
    "Montreal Vancouver Quebec Calgary Edmonton Winnipeg Halifax Sydney Melbourne Brisbane Perth Adelaide Darwin "
    "Hobart Barcelona Seville Valencia Bilbao Malaga Granada Toledo Zaragoza London Berlin Rome Milan Lisbon Brussels "
    "Amsterdam Vienna Geneva Zurich Bern Munich Dublin Athens Oslo Stockholm Copenhagen Helsinki Warsaw Prague "
    "Budapest Moscow Istanbul Ankara Baghdad Tehran Riyadh Dubai Delhi Mumbai Beijing Shanghai Seoul Bangkok Jakarta "
    "Nairobi Lagos Washington York Chicago Lima Brasilia Wellington Auckland",
    "yellow white green black red blue orange purple violet pink brown gray grey gold silver beige",
    "giraffe cheetah cow cattle elephant lion tiger leopard jaguar panther horse zebra camel moose bear whale ostrich "
    "falcon eagle gazelle antelope pronghorn greyhound rabbit hare kangaroo rhino hippo gorilla dog cat sheep goat pig "
    "duck chicken donkey buffalo",
    "Pacific Atlantic Indian Arctic Southern Antarctic",
    "two three four five six seven eight nine ten eleven twelve fourteen " + " ".join(map(str, range(1, 32))),
    "kitten kitty puppy pup cub calf foal chick lamb joey",
    "bee honeybee wasp hornet ant butterfly moth beetle fly termite ladybug mosquito",
    "Mercury Venus Earth Mars Jupiter Saturn Uranus Neptune Pluto",
    "cold warm cool chilly freezing frozen icy mild wet",
    "Portuguese Spanish English French German Italian Dutch Chinese Japanese",
    "January February March April May June July August September October November December",
]
"""Words that answer the same kind of question. A reply that offers two of a kind has not chosen."""
