"""Speculative decoding. `decode` shows the whole of it, and none of it leaves the device."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.outputs import DraftTokenIds

from hpu_specdec.config.widths import Proposers
from hpu_specdec.devices import Device
from hpu_specdec.drafters import load_proposers
from hpu_specdec.drafters.base import TargetPass
from hpu_specdec.ops.input_batch import InputBatch
from hpu_specdec.ops.layout import TokenLayout
from hpu_specdec.runner.batch import Batch, ModelInput, QueuedPass, ScheduledRequest
from hpu_specdec.runner.compaction import PathCompactor
from hpu_specdec.runner.model_runner import HPUModelRunner
from hpu_specdec.runner.proposals import ProposalBuilder
from hpu_specdec.runner.sample.flags import SamplingFlags
from hpu_specdec.runner.states.hidden_states import HiddenStates
from hpu_specdec.runner.states.slot_tables import PLACEHOLDER_TOKEN_ID


class HPUSpecDecodeModelRunner(HPUModelRunner):
    """Unlike vLLM's GPU runner, this one drafts at the start of a step and not at its end.

    So `previous_hidden_states` is all that a drafter needs of the step before, and a request that
    sits out any number of steps finds its own there unchanged.
    """

    def __init__(self, config: VllmConfig, device: Device) -> None:
        super().__init__(config, device)
        self.proposers = load_proposers(config, self.target.model, device)
        # The first is the speculative config's, and only it reads the target's hidden states.
        self.drafter = drafter = next(iter(self.proposers.values()))
        self.target.set_aux_layer_ids(drafter.aux_layer_ids)
        self.attention |= drafter.attention

        # These are the target's aux hidden states at each request's last committed token.
        shape = len(self.tables.seeds), drafter.aux_hidden_size
        self.previous_hidden_states = device.zeros(shape, drafter.aux_dtype)  # [slots, F]
        self.tables.previous_hidden_states = self.previous_hidden_states  # It is reset with them.
        self.hidden_states = HiddenStates(self.previous_hidden_states, self.block_size, device)
        self.paged_states += [self.hidden_states, *self.proposers.values()]

        self.proposals = ProposalBuilder(config, self.inputs, self.tables, drafter)
        self.compact = PathCompactor(self.target.attention.values(), self.block_size, device)
        modules = self.tables, self.hidden_states, *self.target.tables
        self._advance_and_save = device.graphs.wrap("slots", self.advance_and_save, *modules)

    def decode(self, batch: Batch, proposer_names: Proposers = ()) -> QueuedPass:
        self.span.begin_pass()

        # Propose: the target's inputs are each request's last token and a tree of drafts after it.
        # By default the tree is a chain.
        if batch.shape.query_len > 1:
            with self.span("draft"):
                inputs = self.propose(batch, proposer_names)
        else:
            inputs = self.inputs.for_decode(batch)

        # Verify: the target reads them all in one pass, and writes their keys and values.
        with self.span("verify"):
            output = self.forward(inputs)

        with self.span("accept"):
            # Sample and accept: a draft stays if it is the token that was sampled after its parent.
            sampled = self.sampler(batch, inputs, output)
            queued = QueuedPass(batch, inputs, output, sampled.token_ids, sampled.num_committed)
            # Compact: the accepted path of a tree moves to the front, and the rest sees a chain.
            if self.proposals.has_branches(batch):
                queued = self.compact(queued, sampled.path)

        # Commit: the slot tables and `previous_hidden_states` move past the accepted tokens.
        target_pass = self.commit_and_save(queued)

        # Ingest: each proposer catches up with the target.
        self.ingest(target_pass, sole_proposer=_sole_proposer(queued, proposer_names))
        return queued

    def prefill(self, batch: Batch) -> QueuedPass:
        queued = self.run_chunks(batch)
        self.ingest(self.commit_and_save(queued))
        return queued

    def propose(self, batch: Batch, proposer_names: Proposers) -> ModelInput:
        # A request with a grammar's masks got its drafts in `take_draft_token_ids`.
        wanted = (r.num_tokens - 1 for r in batch.requests if r.grammar_bitmask is None)
        depth = max(wanted, default=0)
        # The beams hold the drafts so far, and the noise is what the target will sample with.
        draft_inputs, blocks, noise = self.proposals.start(batch)
        for name in proposer_names:
            beams = self.proposers[name].propose(draft_inputs, blocks, depth, noise)
            draft_inputs = draft_inputs._replace(beams=beams)
        return self.proposals.finish(
            batch, draft_inputs, blocks, self.batcher.grammar_drafts(batch)
        )

    def commit_and_save(self, queued: QueuedPass) -> TargetPass:
        """Commit, and save the hidden states that the next pass of each request starts from."""
        inputs = queued.inputs
        hidden = self.drafter.states_of(inputs.input_ids, queued.output.aux_hidden_states)
        states_before = self._advance_and_save(
            inputs.input_batch,
            queued.sampled,
            queued.num_committed,
            queued.batch.shape.query_len,
            inputs.layout,
            inputs.previous_hidden_states,
            hidden,
        )
        return TargetPass(inputs.input_ids, inputs.layout, inputs.blocks, hidden, states_before)

    def advance_and_save(
        self,
        input_batch: InputBatch,
        sampled: Tensor,  # [B, K or fewer]
        num_committed: Tensor,  # [B]
        query_len: int,
        layout: TokenLayout,
        previous: Any,  # [B, F]
        hidden: Tensor,  # [T, F]
    ) -> Tensor:  # [T, F]
        """These two are one graph, which saves a launch."""
        self.advance(input_batch, sampled, num_committed, query_len)
        return self.hidden_states.save(input_batch, layout, num_committed, previous, hidden)

    def ingest(self, target_pass: TargetPass, sole_proposer: str | None = None) -> None:
        # Every proposer takes in every pass, whether or not it drafted. The prefix cache may share
        # a block as soon as it is full, so a drafter's cache must have no holes.
        with self.span("ingest"):
            for name, proposer in self.proposers.items():
                proposer.ingest(target_pass._replace(is_as_drafted=name == sole_proposer))

    def take_draft_token_ids(self) -> DraftTokenIds:
        """Only a grammar needs to see its drafts, so only those are made here and read.

        The asynchronous scheduler asks about the step that it has just sent. The synchronous one
        asks about the next step, and learns from placeholders how many drafts each request gets.
        """
        requests, drafts = self.scheduled, {}
        if self.has_run:  # So this is the synchronous scheduler.
            k = self.plan.num_spec_tokens_to_schedule
            requests = [self._next_decode(r, k) for r in requests if r.samples_token]
            drafts = {r.state.req_id: [PLACEHOLDER_TOKEN_ID] * k for r in requests}
        requests = [r for r in requests if SamplingFlags.GRAMMAR in r.state.flags]
        drafts |= {r.state.req_id: [] for r in requests}  # A grammar cannot take a placeholder.
        decodes = [r for r in requests if r.start >= len(r.state.prefill_token_ids)]
        batches = self.batcher.decodes([r for r in decodes if r.num_tokens > 1])
        reads = [(batch, self.read_drafts(batch, self.plan.proposers)) for batch in batches]
        for batch, read in reads:
            for request, input_ids in zip(batch.requests, read().tolist(), strict=False):
                drafts[request.state.req_id] = input_ids[1 : request.num_tokens]
                request.state.num_grammar_drafts = request.num_tokens - 1
        return DraftTokenIds(list(drafts), list(drafts.values()))

    def read_drafts(
        self, batch: Batch, proposer_names: Proposers
    ) -> Callable[[], Tensor]:  # [B, W]
        with self.span.ahead("draft"):
            return self.device.read(self.propose(batch, proposer_names).input_ids)

    def _next_decode(self, request: ScheduledRequest, num_drafts: int) -> ScheduledRequest:
        room = self.room_in_cache(request.state) - request.end
        return ScheduledRequest(request.state, request.end, min(1 + num_drafts, room))


def _sole_proposer(queued: QueuedPass, proposer_names: Proposers) -> str | None:
    """Name the proposer whose drafts the target has read unchanged, if there is one."""
    batch = queued.batch
    # A tree that was compacted has left no `tree` in the inputs.
    has_drafts = queued.inputs.tree is not None and any(r.num_tokens > 1 for r in batch.requests)
    is_unchanged = len(proposer_names) == 1 and SamplingFlags.GRAMMAR not in batch.flags
    return proposer_names[0] if has_drafts and is_unchanged else None
