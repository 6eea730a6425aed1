"""llama.cpp's side of `cpu.py`, through its C functions, with no work of the Python wrapper."""

import ctypes
import time

import llama_cpp as llama
from llama_cpp import mtmd_cpp as mtmd

BATCH = 512


@llama.llama_log_callback
def _quiet(level: int, text: bytes, data: object) -> None:
    pass


class LlamaCpp:
    def __init__(
        self, model: str, threads: int, n_ctx: int, flash_attention: bool, lean: bool
    ) -> None:
        self.threads, self.flash_attention = threads, int(flash_attention)
        llama.llama_log_set(_quiet, None)
        llama.llama_backend_init()
        settings = llama.llama_model_default_params()
        settings.n_gpu_layers = 0
        if lean:  # repacked weights are held once, and Gemma's per-layer table is read by row
            settings.load_mode = llama.LLAMA_LOAD_MODE_NONE
            settings.lazy_mode = llama.LLAMA_LAZY_MODE_ON
        self.model = llama.llama_model_load_from_file(model.encode(), settings)
        if not self.model:
            raise RuntimeError(f"llama.cpp cannot load {model}")
        self.vocabulary = llama.llama_model_get_vocab(self.model)
        self.context = self._context(n_ctx, 1)
        self.batch = llama.llama_batch_init(BATCH, 0, 1)
        self.sampler = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        for stage in (
            llama.llama_sampler_init_top_k(40),
            llama.llama_sampler_init_top_p(0.9, 1),
            llama.llama_sampler_init_temp(0.4),
            llama.llama_sampler_init_dist(1234),
        ):
            llama.llama_sampler_chain_add(self.sampler, stage)

    def _context(self, n_ctx: int, sequences: int) -> int:
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = n_ctx * sequences, sequences
        settings.n_batch = settings.n_ubatch = BATCH
        settings.n_threads = settings.n_threads_batch = self.threads
        settings.flash_attn_type = self.flash_attention
        settings.swa_full = False  # faster and smaller, though it gives up some prefix reuse
        return llama.llama_init_from_model(self.model, settings)

    def open_projector(self, path: str) -> None:
        mtmd.mtmd_helper_log_set(_quiet, None)
        settings = mtmd.mtmd_context_params_default()
        settings.use_gpu, settings.n_threads, settings.warmup = False, self.threads, False
        settings.flash_attn_type = self.flash_attention
        self.projector = mtmd.mtmd_init_from_file(path.encode(), self.model, settings)

    def _decode(self, context: int, rows: list[tuple[int, int, int, bool]]) -> None:
        batch = self.batch
        batch.n_tokens = len(rows)
        for i, (token, sequence, position, wanted) in enumerate(rows):
            batch.token[i], batch.pos[i], batch.logits[i] = token, position, wanted
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
        if status := llama.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")

    def _prefill(self, context: int, prompt: str, sequence: int) -> int:
        text = prompt.encode()
        ids = (llama.llama_token * len(text))()
        count = llama.llama_tokenize(self.vocabulary, text, len(text), ids, len(ids), False, True)
        rows = [(ids[i], sequence, i, i == count - 1) for i in range(count)]
        for start in range(0, count, BATCH):
            self._decode(context, rows[start : start + BATCH])
        return count

    def _prefill_media(self, prompt: str, path: str) -> int:
        bitmap = mtmd.mtmd_helper_bitmap_init_from_file(self.projector, path.encode(), False)
        text = mtmd.mtmd_input_text(prompt.encode(), len(prompt.encode()), False, True)
        chunks, length = mtmd.mtmd_input_chunks_init(), llama.llama_pos()
        bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
        status = mtmd.mtmd_tokenize(self.projector, chunks, ctypes.byref(text), bitmaps, 1)
        status = status or mtmd.mtmd_helper_eval_chunks(
            self.projector, self.context, chunks, 0, 0, BATCH, True, ctypes.byref(length)
        )
        mtmd.mtmd_input_chunks_free(chunks)
        mtmd.mtmd_bitmap_free(bitmap)
        if status:
            raise RuntimeError(f"llama.cpp cannot encode {path}: {status}")
        return length.value

    def reply(self, prompt: str, tokens: int, media: tuple[str, str] | None = None) -> list[float]:
        """Seconds from the call to each token, with nothing cached."""
        llama.llama_memory_clear(llama.llama_get_memory(self.context), False)
        start, times = time.perf_counter(), []
        length = (
            self._prefill_media(prompt, media[1])
            if media
            else self._prefill(self.context, prompt, 0)
        )
        while True:
            token = llama.llama_sampler_sample(self.sampler, self.context, -1)
            times.append(time.perf_counter() - start)
            if len(times) == tokens:
                return times
            self._decode(self.context, [(token, 0, length + len(times) - 1, True)])

    def streams(self, prompts: list[str], tokens: int) -> float:
        """Tokens a second of several replies that decode together."""
        context, rows = self._context(512, len(prompts)), []
        for sequence, prompt in enumerate(prompts):
            length = self._prefill(context, prompt, sequence)
            rows.append(
                (llama.llama_sampler_sample(self.sampler, context, -1), sequence, length, True)
            )
        start = time.perf_counter()
        for _ in range(tokens):
            self._decode(context, rows)
            rows = [
                (llama.llama_sampler_sample(self.sampler, context, i), i, position + 1, True)
                for _, i, position, _ in rows
            ]
        elapsed = time.perf_counter() - start
        llama.llama_free(context)
        return len(prompts) * tokens / elapsed
