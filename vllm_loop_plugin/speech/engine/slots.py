"""Per-request state on the GPU, and the backbone's input embeddings ("rows") built from it."""

from typing import Any

import numpy as np
import torch
from msgspec.structs import astuple
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_loop_plugin.speech.config import MAX_FRAMES, SpeechConfig
from vllm_loop_plugin.speech.kernels.sampling.reference import BANNED, FREE, SEEN, UNDRAWN, Draws
from vllm_loop_plugin.speech.utterance import Utterance

_ROWS_PER_LOOKUP = 8192


class Slots:
    """Tensors indexed by vLLM's request slot. An extra slot absorbs writes from padding rows."""

    def __init__(self, model: Any, num_slots: int, device: torch.device) -> None:
        talker, config = model.talker, model.config
        speech = self.speech = SpeechConfig.of(config)
        self.device, self.padding_slot = device, num_slots
        self._hidden_projection = talker.hidden_projection
        self._first_vocabulary = config.vocab_size

        with device:
            # Unsharded tables, with the text projection applied and a last row of zeros (NO_TOKEN).
            parts = torch.arange(speech.text_vocab_size).split(_ROWS_PER_LOOKUP)
            text = torch.cat([talker.text_projection(talker.text_embedding(ids)) for ids in parts])
            zeros = torch.zeros_like(text[:1])
            self._text = torch.cat([text, zeros])
            embeddings = [talker.model.embed_tokens, *talker.code_predictor.model.codec_embedding]
            tables = [table(torch.arange(table.org_vocab_size)) for table in embeddings]
            self._codec = torch.cat([*tables, zeros])
            sizes = [len(table) for table in tables]
            self.codebooks = self._codec[:-1].split(sizes)
            self._codebook_starts = torch.tensor([0, *sizes[:-1]]).cumsum(0)

            # Async scheduling may run one step past the last frame.
            slots, frames = num_slots + 1, MAX_FRAMES + 1
            self.draws = Draws(
                seeds=torch.zeros(slots, dtype=torch.int64),
                settings=torch.zeros(slots, 2, 4, dtype=torch.float32),
                marks=torch.zeros(slots, config.vocab_size, dtype=torch.int8),
                codes=torch.zeros(slots, frames, speech.num_codebooks, dtype=torch.int16),
            )
            self._trailing_ids = torch.zeros(slots, frames, dtype=torch.int32)
            self.next_rows = text.new_zeros(slots, config.hidden_size)

    def fill(
        self,
        slot: int,
        utterance: Utterance,
        first_codes: list[int],
        saved_codes: torch.Tensor | None,
    ) -> torch.Tensor:
        """Initializes a slot, and returns the rows to prefill: the prompt, then any earlier frames.

        After a preemption, `first_codes` are the tokens generated so far, and `saved_codes` has
        all the codes of those frames.
        """
        marks = np.full(self._first_vocabulary, FREE, np.int8)
        marks[first_codes] = SEEN
        marks[self.speech.codebook_size :] = BANNED
        marks[self.speech.codec_tokens["eos"]] = FREE
        marks[utterance.banned_codes] = BANNED
        trailing = np.full(MAX_FRAMES + 1, utterance.trailing_ids[-1], np.int32)
        trailing[: len(utterance.trailing_ids)] = utterance.trailing_ids
        draws = self.draws
        draws.seeds[slot].fill_(utterance.seed)
        async_tensor_h2d(marks, out=draws.marks[slot])
        async_tensor_h2d(trailing, out=self._trailing_ids[slot])
        async_tensor_h2d(
            [astuple(utterance.first), astuple(utterance.rest)], out=draws.settings[slot]
        )
        codes = draws.codes[slot].fill_(UNDRAWN)
        if saved_codes is not None:
            codes.copy_(saved_codes)
        elif utterance.forced_frames:
            async_tensor_h2d(utterance.forced_frames, out=codes[: len(utterance.forced_frames)])

        rows = self._prompt_rows(utterance)
        if frames := len(first_codes):
            replayed = self._rows_after(codes[:frames], self._trailing_ids[slot, :frames])
            rows = torch.cat([rows, replayed])
        return rows

    def feed_back(self, batch: torch.Tensor, frame_codes: torch.Tensor) -> None:
        """Stores each request's next input. `batch` is [2, requests]: slots and frame indices."""
        slots, frames = batch
        self.next_rows[slots] = self._rows_after(frame_codes, self._trailing_ids[slots, frames])

    def _rows_after(self, frame_codes: torch.Tensor, text_ids: torch.Tensor) -> torch.Tensor:
        total = self._codec[frame_codes + self._codebook_starts].sum(1, dtype=torch.float32)
        return (total + self._text[text_ids]).to(self._text.dtype)

    def _prompt_rows(self, utterance: Utterance) -> torch.Tensor:
        ids = async_tensor_h2d([utterance.text_ids, utterance.codec_ids], self.device, torch.int64)
        rows = self._text[ids[0]] + self._codec[ids[1]]
        if utterance.given_at:
            given = async_tensor_h2d(utterance.given(), self.device, rows.dtype)
            places = async_tensor_h2d(utterance.given_at, self.device, torch.int64)
            if not utterance.is_projected:
                # FP16 can overflow here, and NaNs in a KV cache block would reach the next request.
                largest = 0.9 * torch.finfo(rows.dtype).max
                given = self._hidden_projection(given).nan_to_num().clamp(-largest, largest)
            rows[places] = given
        return rows
