"""Two tensor-parallel ranks on one GPU. NCCL refuses that, so they talk through Gloo."""

from vllm.platforms import current_platform
from vllm.v1.worker.gpu_worker import Worker


class SharingWorker(Worker):
    def init_device(self):
        self.local_rank, type(current_platform).dist_backend = 0, "gloo"
        super().init_device()
