"""The models that the stand-in knows. Only qwen3:4b's speed was measured; the others are estimates."""

import math
from dataclasses import dataclass, replace

from support.mac.machines import GIB

KIB = 2**10
MIB = 2**20


@dataclass(frozen=True)
class Speed:
    """Seconds on a base M5."""

    energy_per_request: float
    per_token: float
    per_token_squared: float
    per_output_token: float
    per_batch: float = 0.0  # for up to 512 tokens, however few there are
    scheduling: float = 0.004  # the load_duration of a model that is already loaded

    def reading(self, cached, total):
        return (
            self.per_token * (total - cached)
            + self.per_token_squared * (total**2 - cached**2)
            + self.per_batch * math.ceil((total - cached) / 512)
        )


@dataclass(frozen=True)
class Build:
    """One model's weights, in the format of one runner."""

    name: str
    architecture: str
    facts: dict  # what /api/show tells, without the architecture's prefix
    parameter_size: str
    weights: int
    kv_per_token: int
    speed: Speed
    template: str  # a key of templates.TEMPLATES
    runner: str = "llamacpp"
    quantization: str = "Q4_K_M"
    capabilities: tuple = ("completion", "tools", "thinking")
    recurrent_bytes: int = 0  # the size of a hybrid model's checkpoint
    buffers: int = int(0.4 * GIB)

    @property
    def id(self):
        return f"{self.name} for {self.runner}"

    @property
    def context(self):
        return self.facts["context_length"]

    @property
    def is_hybrid(self):
        return self.recurrent_bytes > 0

    @property
    def is_mlx(self):
        return self.runner == "mlx"


def _shape(context, layers, width, heads=None, kv_heads=None, head_size=None):
    facts = {
        "context_length": context,
        "block_count": layers,
        "embedding_length": width,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
    }
    return {name: value for name, value in facts.items() if value}


_HYBRID_FACTS = {"full_attention_interval": 4, "ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16}

QWEN3 = Build(
    name="qwen3:4b",
    architecture="qwen3",
    facts=_shape(262_144, 36, 2560, heads=32, kv_heads=8, head_size=128),
    parameter_size="4.0B",
    weights=2_497_293_931,
    kv_per_token=144 * KIB,
    speed=Speed(0.0392, 2e-3, 3.16e-8, 1 / 30),  # 13,220 tokens in 32 s, and again in 42 ms
    template="qwen3",
)
QWEN3_LARGER = replace(
    QWEN3,
    name="qwen3:8b",
    facts=_shape(40_960, 36, 4096, heads=32, kv_heads=8, head_size=128),
    parameter_size="8.2B",
    weights=5_225_000_000,
    speed=Speed(0.06, 3.8e-3, 3.16e-8, 1 / 18),
)
LLAMA = Build(
    name="llama3.2:1b",
    architecture="llama",
    facts=_shape(131_072, 16, 2048, heads=32, kv_heads=8, head_size=64),
    parameter_size="1.2B",
    weights=1_321_000_000,
    kv_per_token=32 * KIB,
    speed=Speed(0.014, 5e-4, 1.722e-8, 1 / 70),  # 130,000 tokens in 356 s
    template="llama3.2",
    quantization="Q8_0",
    capabilities=("completion", "tools"),
)
HYBRID = Build(
    name="qwen3.5:9b",
    architecture="qwen35",
    facts=_shape(262_144, 32, 4096, heads=16, kv_heads=4, head_size=256) | _HYBRID_FACTS,
    parameter_size="9.7B",
    weights=6_594_000_000,
    kv_per_token=32 * KIB,
    speed=Speed(0.06, 3.5e-3, 8e-9, 1 / 17),
    template="qwen3.5",
    recurrent_bytes=50 * MIB,
)
HYBRID_MLX = replace(
    HYBRID,
    runner="mlx",
    architecture="qwen3_5",
    facts=_shape(262_144, 32, 4096),  # Ollama reads no head counts from a nested config.json
    weights=8_900_000_000,
    speed=Speed(0.06, 1.5e-3, 5e-9, 1 / 20),
    quantization="nvfp4",
)
SMALL_HYBRID = replace(
    HYBRID,
    name="qwen3.5:0.8b",
    facts=_shape(262_144, 24, 1024, heads=8, kv_heads=2, head_size=256) | _HYBRID_FACTS,
    parameter_size="873M",
    weights=1_036_000_000,
    kv_per_token=12 * KIB,
    speed=Speed(0.014, 4e-4, 3e-9, 1 / 80),
    quantization="Q8_0",
    recurrent_bytes=19 * MIB,
)
PLAIN_MLX = replace(
    QWEN3,
    name="qwen3:4b-mlx",
    runner="mlx",
    facts=_shape(262_144, 36, 2560, heads=32, kv_heads=8),
    speed=Speed(0.04, 1e-3, 2e-8, 1 / 35),
    quantization="nvfp4",
)
JINJA_ONLY = replace(LLAMA, name="jinja-only:1b", template="jinja")

# Any uploaded GGUF is taken to be the product's built-in model.
UPLOADED = Build(
    name="uploaded",
    architecture="llama",
    facts=_shape(262_144, 1, 64, heads=1, kv_heads=1),
    parameter_size="250K",
    weights=MIB,
    kv_per_token=256,
    speed=Speed(0.001, 0, 0, 0.001, per_batch=0.079, scheduling=0.0003),  # 130,000 tokens in 20 s
    template="builtin",
    quantization="F32",
    buffers=50 * MIB,
)

LIBRARY = [QWEN3, QWEN3_LARGER, LLAMA, HYBRID_MLX, HYBRID, SMALL_HYBRID, PLAIN_MLX, JINJA_ONLY]
BUILDS = {build.id: build for build in [*LIBRARY, UPLOADED]}


def builds_named(name):
    """Return the library's builds of a model, with the one that a Mac prefers first."""
    return [build for build in LIBRARY if build.name == name]
