"""What the scheduler writes in the corpus is what a search finds there, and nobody else's."""

import random

import pytest
import torch

from hpu_specdec.ops.corpus import (
    LONGEST_MATCH,
    NO_TAG,
    START,
    best_candidates,
    find_candidates,
    hash_weights,
    num_cells,
    vote,
)
from hpu_specdec.scheduler.corpus import CorpusWriter


class Corpus:
    def __init__(self, size):
        self.writer, self.table = (
            CorpusWriter(size),
            torch.zeros(num_cells(size), dtype=torch.int32),
        )

    def add(self, tokens, tag):
        self.writer.add(tokens, tag, 2)
        self.writer.count_tokens(tag)
        while (cells := self.writer.take_cells()) is not None:
            self.table[cells[0]] = torch.tensor(cells[1])

    def find(self, answer, tag, count=4):
        ending = [*answer[::-1], *[START] * LONGEST_MATCH][:LONGEST_MATCH]
        search = torch.tensor([ending]).int(), torch.tensor([tag]).int()
        return find_candidates(self.table, *search, hash_weights(), count)

    def drafts(self, answer, tag, chains=1):
        voted = vote(*self.find(answer, tag), torch.tensor([4]), chains > 1)
        return best_candidates(voted, 1, chains)[0][0].tolist()


def test_a_longer_match_wins_and_then_the_majority():
    corpus = Corpus(1024)
    for text in ([1, 2, 3, 10, 11, 12, 13], *[[n, 3, 20, 21, 22, 23] for n in (5, 6)]):
        corpus.add(text, 7)
    assert corpus.drafts([1, 2, 3], 7) == [[10, 11, 12, 13]]
    assert corpus.drafts([9, 9, 3], 7) == [[20, 21, 22, 23]]
    assert [chain[0] for chain in corpus.drafts([9, 9, 3], 7, chains=3)] in (
        [20, 3, 10],
        [20, 10, 3],
    )
    assert corpus.drafts([99], 7)[0][0] == 3  # Without a match, it is the commonest token.


@pytest.mark.parametrize("length", [1, 2, 6, 12, 5000])
def test_the_host_knows_of_a_match_in_a_text_of_many_pieces(length):
    corpus, text = Corpus(2**14), random.Random(0).choices(range(150_000), k=6000)
    corpus.add(text, 7)
    answer = [150_001, *text[900 : 900 + length]]
    assert corpus.drafts(answer, 7) == [text[900 + length : 904 + length]]
    assert [corpus.writer.match(answer[-16:], tag) for tag in (7, 8)] == [
        min(length, 12) * (length > 2),
        0,
    ]


def test_no_search_reads_another_tags_token_in_a_ring_that_is_overwritten():
    """In so small a ring, most entries of the index are stale or are another's."""
    corpus, dice, seen = Corpus(64), random.Random(0), 0
    for _ in range(200):
        tag = dice.randint(1, 3)
        corpus.add([dice.choice([0, 1, 10 * tag]) for _ in range(dice.randint(1, 80))], tag)
        for reader in (NO_TAG, 1, 2, 3):
            tokens, matched = corpus.find(dice.choices([0, 1], k=3), reader, 20)
            readable = set(tokens[tokens >= 0].tolist())
            assert readable <= ({0, 1, 10 * reader} if reader else set())
            seen += (matched >= 2).any()
    assert seen > 100
