"""The audio tower, replayed from CUDA graphs: its thousand small kernels take far longer to launch than to run."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from avlm.engine.devices import upload

MAX_GRAPHS = 128
MAX_GRAPH_TOKENS = 512  # 41 s of sound


class Captured(NamedTuple):
    """A graph, with the tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    mel: torch.Tensor
    mask: torch.Tensor
    embeddings: torch.Tensor


class Hearing:
    """One graph for each number of tokens. Padding to more would change the last, which may attend to all alike."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._captured: dict[int, Captured] = {}
        self._captured_with: object = None
        self._is_warm = False

    def read_weights(self) -> None:
        """A graph follows new values, but not new tensors or another scale."""
        if (tower := self._model.audio_tower) is None:
            return
        tensors = (*tower.parameters(), *tower.buffers(), *self._model.embed_audio.parameters())
        if (state := (tower.input_scale, [tensor.data_ptr() for tensor in tensors])) != self._captured_with:
            self._drop_graphs()
            self._captured_with = state

    def _drop_graphs(self) -> None:
        """All or none: with any graph, torch frees its stream's cuBLAS workspace, which the others write to."""
        self._captured, self._is_warm = {}, False

    def embed(self, mel: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """From tensors on the host. On a GPU, the current stream must be one side stream for all calls."""
        device, factor = self._model.device, self._model.audio_tower.config.subsampling_factor
        spare = -mask.shape[1] % factor
        mel = upload(F.pad(mel, (0, 0, 0, spare)), device).to(self._model.dtype)
        mask = upload(F.pad(mask, (0, spare)), device)
        tokens = mask.shape[1] // factor
        has_room = tokens <= MAX_GRAPH_TOKENS and len(self._captured) < MAX_GRAPHS
        if tokens not in self._captured and has_room and self._is_warm:
            try:
                self._captured[tokens] = self._capture(mel, mask)
            except torch.OutOfMemoryError:  # perhaps only because the allocator can't empty its cache during a capture
                torch.cuda.empty_cache()
        if captured := self._captured.get(tokens):
            captured.mel.copy_(mel)
            captured.mask.copy_(mask)
            captured.graph.replay()
            return captured.embeddings.clone()
        embeddings = self._forward(mel, mask)
        self._is_warm = mel.is_cuda  # cuBLAS has set itself up for this stream
        return embeddings

    def _capture(self, mel: torch.Tensor, mask: torch.Tensor) -> Captured:
        """`torch.cuda.graph` would wait for the GPU, and empty the allocator's cache."""
        graph = torch.cuda.CUDAGraph()
        pool = next((captured.graph.pool() for captured in self._captured.values()), None)
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            embeddings = self._forward(mel, mask)
        except BaseException:
            graph.capture_end()
            graph.reset()  # now, and not when its traceback goes
            self._drop_graphs()
            raise
        graph.capture_end()
        return Captured(graph, mel, mask, embeddings)

    def _forward(self, mel: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        # `get_audio_features` would wait for the GPU to learn a length that the prompt already tells.
        with torch.backends.cudnn.flags(enabled=False):  # it would plan its convolutions anew for every length
            heard = self._model.audio_tower(input_features=mel, attention_mask=mask)
        return self._model.embed_audio(heard.last_hidden_state[0])
