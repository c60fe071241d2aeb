"""Have a chat model write training prompts of many kinds.

Left to itself, a small model asks mostly for advice. Given the first words of a request, it also
writes sums, programs, stories and tasks about a passage, whose answers repeat much of the prompt.

    VLLM_TARGET_DEVICE=hpu python examples/varied_prompts.py TARGET COUNT prompts.jsonl
"""

import json
import random
import sys
from pathlib import Path

from vllm import LLM, SamplingParams

OPENINGS = [
    "Write a Python function that|Write a program to|Implement a|Write a C++ function"
    "|In JavaScript,|Fix the bug in this code:\n```python\ndef|Write a SQL query"
    "|Create a script that",
    "Solve|Find the value of|A shop sells|What is the probability|If x|A rectangle has|Let f(x) ="
    "|A train|Calculate the|There are 12|How many|Tom has|The sum of",
    "Suppose that|Here is a riddle:|Which of these|If all|Alice, Bob and|True or false:"
    "|Three people|Why would",
    "Write a story about|Write a poem|Write an email to|Write a short essay on|Draft a"
    "|Describe a|Write a speech|Write a review of|Write a dialogue between",
    "Imagine you are|You are a|Act as a|Pretend that you|Speak as",
    "In physics,|In biology,|Explain how|What is the difference between|In machine learning,"
    "|How does|Design a|In chemistry,",
    "Discuss the|What caused the|Compare|In economics,|In philosophy,|List five|Who was"
    "|What are the arguments for|Analyze the",
]
PASSAGES = (
    "The company|In 1987,|Researchers at|I bought this|The film|Yesterday, the|Sales in the"
    "|The city of|Dear Mr.|The novel|According to the report,|Our team"
)
TASKS = (
    "Summarize this text.|List the names and numbers in this text."
    "|Correct the grammar of this text."
    "|Turn this text into JSON.|Make a table of the facts in this text.|Rewrite this more formally."
    "|Is this text positive or negative? Explain.|Ask and answer three questions about this text."
)


def main(target, count, output):
    llm = LLM(target, max_model_len=256, max_num_seqs=128, enforce_eager=True)
    mark, choose = "<the user's words>", random.Random(0).choice
    turn = llm.get_tokenizer().apply_chat_template(
        [{"role": "user", "content": mark}], tokenize=False
    )
    starts, texts, params = [], [], []
    for number in range(int(count)):
        openings = choose([*OPENINGS, PASSAGES])
        opening, passage = choose(openings.split("|")), openings is PASSAGES
        starts.append(f"{choose(TASKS.split('|'))}\n\n{opening}" if passage else opening)
        texts.append(opening if passage else turn.partition(mark)[0] + opening)
        params.append(SamplingParams(temperature=0.9, max_tokens=48 + 48 * passage, seed=number))
    with Path(output).open("w", encoding="utf-8") as file:
        for start, rest in zip(starts, llm.generate(texts, params), strict=True):
            print(json.dumps({"prompt": start + rest.outputs[0].text}), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
