"""Label trees and DAGs."""

from .core import Hierarchy
from .lookup import PATH_SEPARATOR, join_path, split_path
from .structure import Structure

__all__ = ["PATH_SEPARATOR", "Hierarchy", "Structure", "join_path", "split_path"]
