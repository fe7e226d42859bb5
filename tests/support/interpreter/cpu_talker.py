from vllm.v1.worker.cpu_worker import CPUWorker

from vllm_loop_plugin.speech.engine.worker import TalkerWorkerMixin


class Worker(TalkerWorkerMixin, CPUWorker):
    pass
