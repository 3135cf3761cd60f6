"""The base of views that keep their sources' columns, and only choose rows."""

import abc
from collections.abc import Sequence

from jaxload._source.data import Data
from jaxload._source.reader import Reader


class Rearranged(Reader):
    """A column of such a view is the same view of its sources' columns, so that no other column is read."""

    def __init__(self, *sources: Reader) -> None:
        super().__init__(*sources)
        self.kin = object()

    @abc.abstractmethod
    def over(self, sources: Sequence[Reader]) -> Reader:
        """The same rows of other sources, which are as long as this view's."""

    def column(self, name: str) -> Reader:
        several = len(self.sources) > 1  # then one without rows need not have the column
        view = self.over([each if several and not len(each) else each.column(name) for each in self.sources])
        view.kin = self.kin
        return view

    def together(self, views: Sequence[Reader]) -> Reader:
        return self.over([Data.of(parts) for parts in zip(*(view.sources for view in views))])
