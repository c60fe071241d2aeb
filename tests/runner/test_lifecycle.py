"""Invariant 2: a request keeps one slot, whatever happens around it."""

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from vllm import SamplingParams

from hpu_specdec.runner.sample.flags import SamplingFlags
from hpu_specdec.runner.states.requests import NULL_SLOT, RequestState
from hpu_specdec.runner.warmup import dummy_decode, dummy_prefill
from tests.support.checkpoints.reference import assert_greedy, run_target
from tests.support.engine import assert_drafts, prompt

STEMS = [prompt(80, seed) for seed in range(2)]


def test_any_order_of_arrival_abort_and_preemption(tight, head, target, pytestconfig):
    engine, runner, scheduler = tight, tight.runner, tight.scheduler
    addresses = {name: table.data_ptr() for name, table in runner.tables.named_buffers()}
    everything, preemptions = [], engine.preemptions

    class Lifecycle(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.answers, self.slots = [], {}

        def live(self):
            return [answer for answer in self.answers if answer.finish_reason is None]

        @rule(
            stem=st.sampled_from(STEMS),
            lengths=st.lists(st.integers(1, 80), min_size=1, max_size=4),
            limit=st.integers(1, 40),
        )
        def arrive(self, stem, lengths, limit):
            self.answers += [engine.add(stem[:length], limit) for length in lengths]

        @rule(times=st.integers(1, 8))
        def step(self, times):
            engine.step(times)

        @precondition(live)
        @rule(index=st.integers(0, 7))
        def abort(self, index):
            engine.abort(self.live()[index % len(self.live())])

        @precondition(live)
        @rule()
        def preempt_everyone(self):
            engine.llm.reset_prefix_cache(reset_running_requests=True)

        @invariant()
        def slots_are_kept_and_never_shared(self):
            running = {(r.request_id, r.num_preemptions) for r in scheduler.running}
            slots = {key: runner.requests[key[0]].slot for key in running}
            assert all(self.slots.setdefault(key, slot) == slot for key, slot in slots.items())
            assert len({NULL_SLOT, *slots.values()}) == len(slots) + 1
            assert not set(slots.values()) & set(runner.requests.free_slots)

        def teardown(self):
            # The slots of those still running must hold the target's states, not a neighbour's.
            held = []
            for request in scheduler.running:
                slot = runner.requests[request.request_id].slot
                length = int(runner.tables.num_computed_tokens[slot])
                row = runner.previous_hidden_states[slot].clone()
                held.append((engine.answer_of(request.request_id), length, row))
            engine.drain()
            for answer, length, row in held:
                tokens = answer.prompt + answer.tokens
                if 0 < length < len(tokens):
                    aux_hidden_states, _ = run_target(
                        target, torch.tensor([tokens[:length]]), head.aux_layer_ids
                    )
                    torch.testing.assert_close(row, aux_hidden_states[0, -1], atol=1e-4, rtol=1e-4)

            assert len(runner.requests) == 0 and len(runner.requests.free_slots) == 8
            assert scheduler.kv_cache_manager.usage == 0
            assert_greedy(target, [answer for answer in self.answers if answer.tokens])
            everything.extend(self.answers)

    run_state_machine_as_test(
        Lifecycle,
        settings=settings(
            max_examples=10 if pytestconfig.getoption("wide") else 6,
            stateful_step_count=16,
            deadline=None,
            derandomize=True,
            suppress_health_check=list(HealthCheck),
        ),
    )
    assert_drafts(head, everything)
    assert {answer.finish_reason for answer in everything} == {"abort", "length"}
    assert engine.preemptions > preemptions and any(answer.cached for answer in everything)
    assert addresses == {name: table.data_ptr() for name, table in runner.tables.named_buffers()}


def test_a_reused_slot_keeps_nothing(engines):
    engine = engines()
    engine.run([prompt(20)], 1)
    options = {"temperature": 0.5, "seed": -3, "min_tokens": 30, "logprob_token_ids": [5]}
    answer = engine.add(prompt(20), 40, **options)
    engine.step(4)
    [running] = engine.scheduler.running
    request = engine.runner.requests[running.request_id]
    slot, tables = request.slot, dict(engine.runner.tables.named_buffers())
    assert "previous_hidden_states" in tables and all(t[slot].any() for t in tables.values())
    engine.abort(answer)
    engine.drain()

    def row(slot):
        with torch.inference_mode():
            engine.runner.add_request(RequestState("next", SamplingParams(), seed=0, slot=slot))
        return {name: table[slot].tolist() for name, table in tables.items()}

    fresh = row(slot)
    assert fresh == row(NULL_SLOT) and not any(
        fresh["previous_hidden_states"] + fresh["sampled_token_ids"]
    )


def test_padding_touches_only_the_null_slot_and_block(engines):
    engine = engines()
    runner, batcher = engine.runner, engine.runner.batcher
    engine.run([prompt(30, n) for n in range(8)])

    def state():
        tables = [table[NULL_SLOT + 1 :].clone() for table in runner.tables.buffers()]
        return tables + [
            cache.view(layer.spec.num_kv_heads, -1, layer.spec.block_size, cache.shape[1])[
                :, 1:
            ].clone()
            for layer in runner.attention.values()
            for cache in layer.caches
        ]

    before = state()
    with torch.inference_mode():
        dummy_prefill(
            runner,
            batcher.prefill_buckets.largest,
            batcher.prefill_batch_sizes[-1],
            ~SamplingFlags.NONE,
        )
        dummy_decode(runner, batcher.decode_buckets.largest, ~SamplingFlags.NONE)
    assert all(map(torch.equal, before, state()))
