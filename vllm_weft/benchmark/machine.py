"""The platform, device and package versions that a benchmark runs on."""

from dataclasses import dataclass

from vllm_weft import settings
from vllm_weft.benchmark.results import REFERENCE_VARIANT
from vllm_weft.plugin.detection import detect


class PluginOffError(RuntimeError):
    pass


@dataclass(frozen=True)
class Machine:
    platform: str
    device: str
    name: str
    versions: dict[str, str]

    @classmethod
    def detect(cls) -> "Machine":
        platform, reason, _ = detect()
        if not platform:
            raise PluginOffError(f"The plugin is off: {reason}. Run `vllm-weft doctor`.")
        import torch
        import vllm
        from vllm.platforms import current_platform

        if (device := current_platform.device_type) == "cpu":
            import cpuinfo

            name = f"{cpuinfo.get_cpu_info().get('brand_raw')}, {torch.get_num_threads()} threads"
        else:
            name = current_platform.get_device_name()
        return cls(platform, device, name, {"vLLM": vllm.__version__, "torch": torch.__version__})

    def __str__(self) -> str:
        return "; ".join([self.name, *map(" ".join, self.versions.items())])

    def get_baseline(self) -> tuple[str, dict[str, str]]:
        """The variant name and the environment variables of an engine without the plugin."""
        if self.platform == "cpu":  # vLLM's CUDA wheel needs the plugin to run on a CPU.
            env = {settings.BACKEND.name: "reference", settings.PASSES.name: "none"}
            return REFERENCE_VARIANT, env
        return "stock", {settings.DISABLE.name: "1"}
