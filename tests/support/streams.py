"""Sending streamed input to an engine in the test's own process."""

from collections import defaultdict

from vllm import SamplingParams

from tests.support.checkpoints.reference import assert_greedy
from tests.support.engine import Answer


class Client:
    """Talks to the engine core as `AsyncLLM` does, and keeps each request's answers."""

    def __init__(self, engine):
        self.engine, self.core = engine, engine.llm.llm_engine.engine_core
        self.pieces, self.outputs = defaultdict(list), defaultdict(list)

    def send(self, name, tokens, max_tokens, resumable=True, **options):
        self.pieces[name].append((tokens, max_tokens))
        rendered = self.engine.llm.renderer.render_cmpl([{"prompt_token_ids": list(tokens)}])[0]
        params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, **options)
        process = self.engine.llm.llm_engine.input_processor.process_inputs
        self.core.add_request(process(name, rendered, params, ("generate",), resumable=resumable))

    def run(self):
        for _ in range(60):
            for output in self.core.get_output().outputs:
                self.outputs[output.request_id].append(output)

    def assert_answered(self):
        """Every piece has had the answer that it would get alone."""
        for name, pieces in self.pieces.items():
            said = [token for output in self.outputs[name] for token in output.new_token_ids]
            assert len(said) == sum(max_tokens for _, max_tokens in pieces), name
            context = []
            for tokens, max_tokens in pieces:
                answer, said = said[:max_tokens], said[max_tokens:]
                assert_greedy(self.engine.target, [Answer(name, context + tokens, answer)])
                context += tokens + answer[:-1]  # vLLM drops each answer's last token.

    def close(self):
        self.core.abort_requests(list(self.pieces))
        self.run()
        self.pieces.clear()
        self.outputs.clear()
        assert self.engine.scheduler.kv_cache_manager.usage == 0
        assert self.engine.llm.reset_prefix_cache()
