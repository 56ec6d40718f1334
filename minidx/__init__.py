"""Small, fixed-size neural nets: shapes proved by mypy, trained as machine code."""

from minidx import metrics, ops, problems
from minidx.aliases import AnyModel, Block, BlockModel
from minidx.errors import (
    CheckpointError,
    ConfigError,
    DataError,
    DivergenceError,
    MinidxError,
    ShapeError,
)
from minidx.export.c import export_c
from minidx.export.onnx import export_onnx
from minidx.export.report import ExportReport
from minidx.export.rust import export_rust, import_rust
from minidx.export.torch import import_torch
from minidx.gradients import (
    ArrayGrads,
    ClassActivation,
    ClassBias,
    ClassWrapper,
    GradClass,
    Gradients,
    NoGrads,
    TupleGrads,
)
from minidx.layers.activations import (
    ELU,
    GELU,
    Cosine,
    CReLU,
    LeakyReLU,
    ReLU,
    SCReLU,
    Sigmoid,
    SiLU,
    Sine,
    Softmax,
    Softplus,
    Swish,
    Tanh,
)
from minidx.layers.base import AnyLayer, Input, Layer, SameShape, Sequential
from minidx.layers.combining import Concat, Frozen, LRScale, Residual
from minidx.layers.dense import Bias, Dense, Diag, Linear, ScalarScale
from minidx.layers.gated import GLU
from minidx.layers.normalising import (
    BatchNorm,
    Dropout,
    DyT,
    LayerNorm,
    RMSNorm,
    Standardize,
    Unstandardize,
)
from minidx.layers.scope import Scope
from minidx.layers.sparse import PairwiseMul, Slice, SparseLinear
from minidx.layers.spatial import (
    AvgPool1d,
    AvgPool2d,
    Conv1d,
    Conv2d,
    Flatten,
    GlobalAvgPool,
    MaxPool1d,
    MaxPool2d,
    Reshape,
)
from minidx.losses import (
    BCE,
    L1,
    MSE,
    BCEWithLogits,
    CosineDistance,
    CrossEntropy,
    Huber,
    Loss,
    Quantile,
    loss_function,
)
from minidx.models.loading import load
from minidx.models.model import Model
from minidx.ops import Tensor
from minidx.optimizers.base import Optimizer, Step, Weight
from minidx.optimizers.loss_scaled import Momentum, RMSMomentum, TrainParams
from minidx.optimizers.schedules import CosineDecay, LinearDecay, Rate, Schedule, StepDecay
from minidx.optimizers.usual import SGD, AdaBelief, Adagrad, Adam, AdamW, RMSProp
from minidx.serialization.reading import from_json
from minidx.serialization.writing import to_json
from minidx.shapes import AnyShape, Size
from minidx.training.fitting import History
from minidx.training.options import Checkpoints, EarlyStopping, Plateau, Recording
from minidx.training.record import Record, read_record
from minidx.training.trainer import Trainer

__version__ = "0.1.0"

__all__ = [
    "BCE",
    "ELU",
    "GELU",
    "GLU",
    "L1",
    "MSE",
    "SGD",
    "AdaBelief",
    "Adagrad",
    "Adam",
    "AdamW",
    "AnyLayer",
    "AnyModel",
    "AnyShape",
    "ArrayGrads",
    "AvgPool1d",
    "AvgPool2d",
    "BCEWithLogits",
    "BatchNorm",
    "Bias",
    "Block",
    "BlockModel",
    "CReLU",
    "CheckpointError",
    "Checkpoints",
    "ClassActivation",
    "ClassBias",
    "ClassWrapper",
    "Concat",
    "ConfigError",
    "Conv1d",
    "Conv2d",
    "Cosine",
    "CosineDecay",
    "CosineDistance",
    "CrossEntropy",
    "DataError",
    "Dense",
    "Diag",
    "DivergenceError",
    "Dropout",
    "DyT",
    "EarlyStopping",
    "ExportReport",
    "Flatten",
    "Frozen",
    "GlobalAvgPool",
    "GradClass",
    "Gradients",
    "History",
    "Huber",
    "Input",
    "LRScale",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LinearDecay",
    "Loss",
    "MaxPool1d",
    "MaxPool2d",
    "MinidxError",
    "Model",
    "Momentum",
    "NoGrads",
    "Optimizer",
    "PairwiseMul",
    "Plateau",
    "Quantile",
    "RMSMomentum",
    "RMSNorm",
    "RMSProp",
    "Rate",
    "ReLU",
    "Record",
    "Recording",
    "Reshape",
    "Residual",
    "SCReLU",
    "SameShape",
    "ScalarScale",
    "Schedule",
    "Scope",
    "Sequential",
    "ShapeError",
    "SiLU",
    "Sigmoid",
    "Sine",
    "Size",
    "Slice",
    "Softmax",
    "Softplus",
    "SparseLinear",
    "Standardize",
    "Step",
    "StepDecay",
    "Swish",
    "Tanh",
    "Tensor",
    "TrainParams",
    "Trainer",
    "TupleGrads",
    "Unstandardize",
    "Weight",
    "export_c",
    "export_onnx",
    "export_rust",
    "from_json",
    "import_rust",
    "import_torch",
    "load",
    "loss_function",
    "metrics",
    "ops",
    "problems",
    "read_record",
    "to_json",
]
