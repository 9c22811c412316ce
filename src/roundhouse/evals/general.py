"""General questions, by which a tuned model shows what it still knows. Training never sees them."""

from roundhouse.core.requests import thinking_settings
from roundhouse.evals.cases import Case

# Each with the words that a right answer may hold.
_QUESTIONS = """\
What is the capital of France?|Paris
What is the capital of Japan?|Tokyo
What is the capital of Italy?|Rome
What is the capital of Germany?|Berlin
What is the capital of Spain?|Madrid
What is the capital of Egypt?|Cairo
What is the capital of Russia?|Moscow
What is the capital of Greece?|Athens
In which country is the city of Sydney?|Australia
In which country are the Taj Mahal and Mumbai?|India
On which continent is Kenya?|Africa
On which continent is Brazil?|South America
Which is the largest ocean?|Pacific
Which is the highest mountain on Earth?|Everest
Which river flows through London?|Thames
Which is the largest hot desert?|Sahara
Which language is spoken in Brazil?|Portuguese
What is the currency of Japan?|yen
In which city is the Statue of Liberty?|New York
Which country has a maple leaf on its flag?|Canada
Which planet is the largest?|Jupiter
Which planet is called the red planet?|Mars
Which planet is closest to the Sun?|Mercury
What is the name of our galaxy?|Milky Way
What is the chemical formula of water?|H2O|H₂O
What is the chemical symbol of gold?|Au
Which gas do people need to breathe in?|oxygen
Which force makes things fall to the ground?|gravity|gravitational
What is frozen water called?|ice
Which organ pumps blood through the body?|heart
By which process do plants make food from sunlight?|photosynthesis
Which molecule carries genetic information?|DNA
What is the hardest natural material?|diamond|diamonds
Which is the lightest chemical element?|hydrogen
Who developed the theory of relativity?|Einstein
Who proposed evolution by natural selection?|Darwin
Who wrote Romeo and Juliet?|Shakespeare
Who painted the Mona Lisa?|Vinci|Leonardo
Who wrote the Harry Potter books?|Rowling
Who was the first president of the United States?|Washington
Who was the first person to walk on the Moon?|Armstrong
In which year did the Second World War end?|1945
Who wrote Pride and Prejudice?|Austen
Who invented the telephone?|Bell
What is 2 + 2?|4|four
What is 3 times 3?|9|nine
What is 10 minus 4?|6|six
What is 5 + 7?|12|twelve
What is half of 100?|50|fifty
What is the square root of 64?|8|eight
How many days are in a week?|7|seven
How many months are in a year?|12|twelve
How many minutes are in an hour?|60|sixty
How many sides does a triangle have?|3|three
How many legs does a spider have?|8|eight
How many letters does the English alphabet have?|26|twenty-six
Which day comes after Monday?|Tuesday
Which month comes after March?|April
What is the opposite of hot?|cold
What is the opposite of up?|down
What is the plural of child?|children
What is the past tense of go?|went
How do you say thank you in Spanish?|gracias
How do you say hello in French?|bonjour|salut
What colour is a ripe banana?|yellow
What colour do blue and yellow make?|green
What do bees make?|honey
Which is the largest animal on Earth?|whale
Which is the fastest animal on land?|cheetah
What is a young dog called?|puppy|pup
Which fruit is wine made from?|grapes|grape
Which season comes after winter?|spring
What does CPU stand for?|central processing unit
What does HTML stand for?|markup language
Which keyword defines a function in Python?|def
Which SQL statement reads rows from a table?|SELECT
Tom has a red car and Ann has a blue bike. What does Ann ride?|bike|bicycle
Which company makes the iPhone?|Apple
In which sport do players score goals at the World Cup?|football|soccer
Which instrument has 88 keys?|piano"""


def general_cases() -> list[Case]:
    options = thinking_settings(False)["template_options"]
    return [
        Case(
            row,
            {"messages": [{"role": "user", "content": question}], "template_options": options},
            {"role": "assistant", "content": answer},
            others,
        )
        for row, (question, answer, *others) in enumerate(line.split("|") for line in _QUESTIONS.splitlines())
    ]
