"""Lets objects that hold lambdas through the standard pickler, as spawned loader workers need."""

import copyreg
import pickle
import threading
from typing import Any

_state = threading.local()


class DillFallback:
    """If the standard pickler refuses this object's `transform`, the whole object travels through dill."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not getattr(_state, 'in_dill', False):
            try:
                pickle.dumps(vars(self)['transform'])
            except (pickle.PicklingError, AttributeError, TypeError):
                import dill

                _state.in_dill = True
                try:
                    return dill.loads, (dill.dumps(self, recurse=True),)
                finally:
                    _state.in_dill = False
        return copyreg.__newobj__, (type(self),), self.__getstate__()  # type: ignore[attr-defined]

    def __copy__(self) -> Any:
        twin = object.__new__(type(self))
        vars(twin).update(self.__getstate__())
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)
