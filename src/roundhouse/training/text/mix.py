"""The base's own answers to general prompts. Learned beside a narrow task, they keep the rest of what it can do.

None of the prompts is among the questions that judge that, or about the same fact.
"""

import random
from itertools import product

from roundhouse.core.errors import InvalidRequest
from roundhouse.core.examples import Example
from roundhouse.core.requests import thinking_settings
from roundhouse.evals.asking import Contestant
from roundhouse.evals.cases import Case

_TOKENS = 40  # of an answer: how it begins decides most
# Each group's forms are filled with each of its subjects.
_GROUPS = {
    "What is the capital of {}?|What is {} known for?|Where is {}?": "Norway,Peru,Thailand,Poland,Cuba,Ireland,Iran,"
    "Hungary,Morocco,Chile,Vietnam,Finland",
    "Who was {}?|When did {} live?|What did {} achieve?": "Marie Curie,Mozart,Cleopatra,Gandhi,Galileo,Napoleon,"
    "Charles Dickens,Picasso,Alan Turing,Aristotle",
    "Who wrote {}?": "Moby-Dick,War and Peace,The Hobbit,Frankenstein,the Odyssey,Don Quixote,Animal Farm,Dracula",
    "What is {}?|Explain {} in a sentence.": "inflation,a volcano,democracy,a vaccine,an algorithm,a prime number,"
    "electricity,a mortgage,a metaphor,a database,climate change,a glacier,jazz,an atom,a password,encryption",
    "What is {}?": "8 + 9,6 times 7,20 minus 5,15 + 15,4 times 5,81 divided by 9,a third of 90,11 + 12,7 squared",
    "How many {}?": "hours are in a day,seconds are in a minute,sides does a hexagon have,wheels does a bicycle have,"
    "players are in a basketball team,centimetres are in a metre,continents are there,years are in a century",
    "Which {}?": "planet has the brightest rings,bird cannot fly,animal has a trunk,metal is liquid when cold,"
    "river is the longest in Asia,country has the most people,organ cleans the blood,gas makes drinks fizz,"
    "month is the shortest,animal is the tallest,city hosts the Oktoberfest,company makes Windows,vitamin is in lemons,"
    "language is spoken in Austria,country is shaped like a boot,tool drives in nails",
    "In which {}?": "year did the Titanic sink,city is the Golden Gate Bridge,country is Machu Picchu,"
    "sport is there a wicket,ocean is Madagascar,century did the Renaissance begin",
    "What is the opposite of {}?|Give me another word for {}.": "happy,early,heavy,cheap,quiet,empty",
    "Translate into German: {}|How do you say {} in Italian?": "good morning,the cat,see you tomorrow,a glass of milk",
    "What do {} eat?|Where do {} live?": "pandas,owls,penguins,camels,frogs",
    "What colour is {}?|What does {} look like?": "a flamingo,the sky at sunset,a ripe tomato,a zebra",
    "What does {} stand for?": "NASA,USB,GPS,RAM,PDF,UNESCO",
    "How do I {}?|Give me a tip to {}.": "boil an egg,sleep better,learn a language,save money,write a cover letter,"
    "clean a window,reverse a list in JavaScript,list the files in a folder,grow tomatoes,run a meeting",
    "Why {}?": "is the sea salty,do leaves fall,do we yawn,does bread rise,do ships float,do cats purr",
    "Write {}.": "a short poem about rain,a polite reminder of an invoice,a slogan for a bakery,a joke about computers,"
    "a function that adds two numbers,the first line of a ghost story,a birthday wish,three names for a boat",
    "{}": "Hello!,Good evening.,Who are you?,What can you do?,Thanks for your help.,I feel tired today.,"
    "Is a tomato a fruit?,Can fish hear?,"
    "Mia is older than Ben. Who is younger?,Correct this: she don't like it.,Tell me something surprising.",
}


def prompts() -> list[str]:
    """In an order whose every start is a fair share of the kinds."""
    pairs = (pair for forms, subjects in _GROUPS.items() for pair in product(forms.split("|"), subjects.split(",")))
    found = [form.format(subject) for form, subject in pairs]
    return random.Random(0).sample(found, len(found))


async def mix_of(base: Contestant, count: int) -> list[Example]:
    """If there are more examples than prompts, they repeat."""
    options = {"template_options": thinking_settings(False)["template_options"]}
    cases = [Case(0, {"messages": [{"role": "user", "content": each}], **options}, None) for each in prompts()[:count]]
    answers = await base.answers([case.request(_TOKENS) for case in cases])
    examples = [
        case.example | {"messages": [*case.example["messages"], answer.turn | {"unfinished": answer.cut}]}
        for case, answer in zip(cases, answers, strict=True)
        if answer.text.strip()
    ]
    if not examples:
        cause = answers[0].error or "its answers are empty"
        raise InvalidRequest(f"The base cannot answer general prompts, so there is nothing to mix in: {cause}", "mix")
    return [examples[index % len(examples)] for index in range(count)]
