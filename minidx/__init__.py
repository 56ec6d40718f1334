"""Small, fixed-size neural nets: shapes proved by mypy, trained as machine code."""

import inspect as _inspect

from minidx import metrics as metrics, ops as ops, problems as problems
from minidx.errors import (
    CheckpointError as CheckpointError,
    ConfigError as ConfigError,
    DataError as DataError,
    DivergenceError as DivergenceError,
    MinidxError as MinidxError,
    ShapeError as ShapeError,
)
from minidx.export.c import export_c as export_c
from minidx.export.onnx import export_onnx as export_onnx
from minidx.export.raw import export_raw as export_raw
from minidx.export.report import ExportReport as ExportReport
from minidx.export.rust import export_rust as export_rust, import_rust as import_rust
from minidx.export.torch import import_torch as import_torch
from minidx.gradients import (
    ArrayGrads as ArrayGrads,
    ClassActivation as ClassActivation,
    ClassBias as ClassBias,
    ClassWrapper as ClassWrapper,
    GradClass as GradClass,
    Gradients as Gradients,
    NoGrads as NoGrads,
    TupleGrads as TupleGrads,
)
from minidx.importing.onnx import from_onnx as from_onnx
from minidx.layers.activations import (
    ELU as ELU,
    GELU as GELU,
    SELU as SELU,
    Clamp as Clamp,
    Cosine as Cosine,
    CReLU as CReLU,
    Exp as Exp,
    LeakyReLU as LeakyReLU,
    Mish as Mish,
    PReLU as PReLU,
    ReLU as ReLU,
    ReLU6 as ReLU6,
    SCReLU as SCReLU,
    Sigmoid as Sigmoid,
    SiLU as SiLU,
    Sine as Sine,
    SoftClip as SoftClip,
    Softmax as Softmax,
    Softplus as Softplus,
    Swish as Swish,
    Tanh as Tanh,
)
from minidx.layers.attention import (
    MultiheadAttention as MultiheadAttention,
    PositionalEncoding as PositionalEncoding,
)
from minidx.layers.base import AnyLayer as AnyLayer, Layer as Layer, SameShape as SameShape
from minidx.layers.branching import (
    Average as Average,
    Concat as Concat,
    Each as Each,
    Ensemble as Ensemble,
    Fork as Fork,
    Parallel as Parallel,
)
from minidx.layers.convolution import (
    Conv1d as Conv1d,
    Conv2d as Conv2d,
    Conv3d as Conv3d,
    ConvTranspose1d as ConvTranspose1d,
    ConvTranspose2d as ConvTranspose2d,
)
from minidx.layers.dense import (
    Bias as Bias,
    Dense as Dense,
    Diag as Diag,
    Linear as Linear,
    Parameter as Parameter,
    Projection as Projection,
    ScalarScale as ScalarScale,
)
from minidx.layers.gated import GLU as GLU
from minidx.layers.graphs import GATConv as GATConv, GCNConv as GCNConv, SAGEConv as SAGEConv
from minidx.layers.normalization import (
    BatchNorm as BatchNorm,
    Dropout as Dropout,
    DyT as DyT,
    GaussianNoise as GaussianNoise,
    LayerNorm as LayerNorm,
    RMSNorm as RMSNorm,
    Standardize as Standardize,
    Unstandardize as Unstandardize,
)
from minidx.layers.numerical import PiecewiseLinear as PiecewiseLinear
from minidx.layers.pooling import (
    AdaptiveAvgPool1d as AdaptiveAvgPool1d,
    AdaptiveAvgPool2d as AdaptiveAvgPool2d,
    AvgPool1d as AvgPool1d,
    AvgPool2d as AvgPool2d,
    GlobalAvgPool as GlobalAvgPool,
    LiftPool2d as LiftPool2d,
    MaxPool1d as MaxPool1d,
    MaxPool2d as MaxPool2d,
    MaxPool3d as MaxPool3d,
)
from minidx.layers.recurrent import (
    GRU as GRU,
    LSTM as LSTM,
    RNN as RNN,
    Last as Last,
    MeanPool as MeanPool,
)
from minidx.layers.scope import Scope as Scope
from minidx.layers.sequential import Input as Input, Sequential as Sequential
from minidx.layers.shaping import Flatten as Flatten, Reshape as Reshape, Transpose as Transpose
from minidx.layers.sizes import Plus as Plus, Times as Times
from minidx.layers.sparse import (
    Embedding as Embedding,
    PairwiseMul as PairwiseMul,
    Slice as Slice,
    SparseLinear as SparseLinear,
)
from minidx.layers.transformer import (
    TransformerDecoderLayer as TransformerDecoderLayer,
    TransformerEncoderLayer as TransformerEncoderLayer,
)
from minidx.layers.tuples import (
    Add as Add,
    Identity as Identity,
    Join as Join,
    Multiply as Multiply,
    Pick as Pick,
    Select as Select,
    Stack as Stack,
)
from minidx.layers.wrappers import (
    FakeQuantize as FakeQuantize,
    Frozen as Frozen,
    LRScale as LRScale,
    Residual as Residual,
)
from minidx.losses import (
    BCE as BCE,
    L1 as L1,
    MSE as MSE,
    BCEWithLogits as BCEWithLogits,
    CosineDistance as CosineDistance,
    CrossEntropy as CrossEntropy,
    Focal as Focal,
    GaussianNLL as GaussianNLL,
    Hinge as Hinge,
    Huber as Huber,
    InUnits as InUnits,
    KLDiv as KLDiv,
    Loss as Loss,
    MultiLoss as MultiLoss,
    Quantile as Quantile,
    loss_function as loss_function,
)
from minidx.models.aliases import AnyModel as AnyModel, Block as Block, BlockModel as BlockModel
from minidx.models.ensembles import ensemble as ensemble
from minidx.models.loading import load as load
from minidx.models.model import Model as Model
from minidx.models.stream import Stream as Stream
from minidx.ops import Tensor as Tensor
from minidx.optimizers.base import Optimizer as Optimizer, Step as Step, Weight as Weight
from minidx.optimizers.loss_scaled import (
    Momentum as Momentum,
    RMSMomentum as RMSMomentum,
    TrainParams as TrainParams,
)
from minidx.optimizers.schedules import (
    CosineCycles as CosineCycles,
    CosineDecay as CosineDecay,
    ExponentialDecay as ExponentialDecay,
    LinearDecay as LinearDecay,
    Piecewise as Piecewise,
    Rate as Rate,
    Schedule as Schedule,
    StepDecay as StepDecay,
)
from minidx.optimizers.standard import (
    SGD as SGD,
    AdaBelief as AdaBelief,
    Adagrad as Adagrad,
    Adam as Adam,
    AdamW as AdamW,
    RAdam as RAdam,
    Ranger as Ranger,
    RMSProp as RMSProp,
)
from minidx.serialization.reading import from_json as from_json
from minidx.serialization.writing import to_json as to_json
from minidx.shapes import AnyShape as AnyShape, Size as Size
from minidx.solvers.descent import Solution as Solution
from minidx.solvers.methods import (
    LevenbergMarquardt as LevenbergMarquardt,
    Solver as Solver,
)
from minidx.solvers.quasi_newton import LBFGS as LBFGS, SSBroyden as SSBroyden
from minidx.solvers.solve import Term as Term, solve as solve
from minidx.training.compiled import CompiledFunction as CompiledFunction, compile as compile
from minidx.training.history import History as History
from minidx.training.options import (
    Checkpoints as Checkpoints,
    EarlyStopping as EarlyStopping,
    Plateau as Plateau,
    Recording as Recording,
)
from minidx.training.record import Record as Record, read_record as read_record
from minidx.training.trainer import Trainer as Trainer
from minidx.upgrade import accept_old_pickles as _accept_old_pickles

__version__ = "0.2.0"

__all__ = [name for name in dir() if name[0] != "_" and not _inspect.ismodule(globals()[name])]
__all__ += ["metrics", "ops", "problems"]
_accept_old_pickles()
