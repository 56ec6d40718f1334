"""Train a model on a table, evaluate it and predict with it.

These functions are the Python form of the `minidx` commands. Reading Parquet files and spreadsheets
needs the "tables" extra.
"""

from minidx.tables.config import Column, RunConfig
from minidx.tables.evaluation import Evaluation, evaluate
from minidx.tables.prediction import Predictions, predict
from minidx.tables.reader import TableFormat
from minidx.tables.suggestion import suggest
from minidx.tables.training import Result, train

__all__ = [
    "Column",
    "Evaluation",
    "Predictions",
    "Result",
    "RunConfig",
    "TableFormat",
    "evaluate",
    "predict",
    "suggest",
    "train",
]
