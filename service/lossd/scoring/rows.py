"""Rows from the files of a shard, each of which knows where it came from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from lossd.files import take
from lossd.files.arrow import select
from lossd.files.blocks import ArrowArray
from lossd_client.wire.dtypes import Array
from lossd_client.wire.tensors import UntypedTensor, WireTensor, values

ROW_BITS = 40


@dataclass(frozen=True)
class Rows:
    tensors: Mapping[str, WireTensor]
    texts: Mapping[str, ArrowArray]
    bad: Array
    origins: Mapping[int, Array]  # by source: the place of each row's file above ROW_BITS, and its row number below
    names: Mapping[str, Sequence[str]]  # of the columns that each tensor was read from
    progress: float

    def __len__(self) -> int:
        return len(self.bad)

    def __getitem__(self, chosen: slice | Array) -> "Rows":
        texts = {name: x[chosen] if isinstance(chosen, slice) else select(x, chosen) for name, x in self.texts.items()}
        origins = {source: each[chosen] for source, each in self.origins.items()}
        return Rows(take(self.tensors, chosen), texts, self.bad[chosen], origins, self.names, self.progress)

    def beside(self, other: "Rows") -> "Rows":
        """With the columns of as many rows from another source."""
        return Rows(
            {**self.tensors, **other.tensors},
            {**self.texts, **other.texts},
            self.bad | other.bad,
            {**self.origins, **other.origins},
            {**self.names, **other.names},
            self.progress,
        )

    @property
    def is_ragged(self) -> bool:
        return any(values(tensor).dtype == object for tensor in self.tensors.values())

    def by_shape(self) -> Iterator[tuple[slice | Array, "Rows"]]:
        """The rows whose lists are of one length, and their places. No loss or network then needs padding."""
        ragged = {name: values(each) for name, each in self.tensors.items() if values(each).dtype == object}
        if not ragged:
            yield slice(None), self
            return
        lengths = np.array([[len(row) for row in each] for each in ragged.values()])
        _, first, kinds = np.unique(lengths, axis=1, return_index=True, return_inverse=True)
        places = np.split(np.argsort(kinds, kind="stable"), np.bincount(kinds).cumsum()[:-1])
        for kind in np.argsort(first):
            rows = self[places[kind]]
            dense = {name: like(rows.tensors[name], np.stack(list(values(rows.tensors[name])))) for name in ragged}
            yield places[kind], replace(rows, tensors={**rows.tensors, **dense})


def concatenate(parts: Sequence[Rows]) -> Rows:
    """Of one source."""
    first = parts[0]
    return replace(
        first,
        tensors={
            name: like(x, _joined([values(part.tensors[name]) for part in parts])) for name, x in first.tensors.items()
        },
        texts={name: _joined_texts([part.texts[name] for part in parts]) for name in first.texts},
        bad=np.concatenate([part.bad for part in parts]),
        origins={source: np.concatenate([part.origins[source] for part in parts]) for source in first.origins},
    )


def like(tensor: WireTensor, array: Array) -> WireTensor:
    return UntypedTensor(array) if isinstance(tensor, UntypedTensor) else array


def _joined(arrays: Sequence[Array]) -> Array:
    if len({array.shape[1:] for array in arrays}) > 1:
        arrays = [np.fromiter(array, object, len(array)) for array in arrays]
    return np.concatenate(arrays)


def _joined_texts(arrays: Sequence[ArrowArray]) -> ArrowArray:
    are_alike = len({array.type for array in arrays}) == 1
    return pa.concat_arrays(arrays if are_alike else [array.cast(pa.string()) for array in arrays])
