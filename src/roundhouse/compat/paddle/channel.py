"""A result or a failure, as Paddle's hooks are handed it."""

from enum import Enum
from typing import Any

import numpy as np


class ChannelDataErrcode(Enum):
    OK = 0
    PRODUCT_ERROR = 50
    NOT_IMPLEMENTED = 3000
    CLOSED_ERROR = 3001
    NO_SERVICE = 3002
    INIT_ERROR = 3003
    CONF_ERROR = 4000
    INPUT_PARAMS_ERROR = 5000
    TIMEOUT = 6000
    TYPE_ERROR = 7000
    RPC_PACKAGE_ERROR = 8000
    CLIENT_ERROR = 9000
    UNKNOW = 10000


class ProductErrCode(Enum):
    """Subclass it for a pipeline's own codes, from 51 to 99."""


class ChannelDataType(Enum):
    DICT = 0
    CHANNEL_NPDATA = 1
    ERROR = 2


class ChannelData:
    def __init__(
        self,
        datatype: int | None = None,
        npdata: Any = None,
        dictdata: Any = None,
        data_id: int | None = None,
        log_id: int | None = None,
        error_code: int | None = None,
        error_info: str | None = None,
        prod_error_code: int | None = None,
        prod_error_info: str | None = None,
    ) -> None:
        self._values = dictdata if npdata is None else npdata
        self.id, self.log_id = data_id, log_id
        self.error_code, self.error_info = error_code or 0, error_info or ""
        self.prod_error_code, self.prod_error_info = prod_error_code, prod_error_info
        arrays = isinstance(self._values, dict) and all(
            isinstance(each, np.ndarray | list) for each in self._values.values()
        )
        kind = (
            ChannelDataType.ERROR if error_code else ChannelDataType.CHANNEL_NPDATA if arrays else ChannelDataType.DICT
        )
        self.datatype = kind.value if datatype is None else datatype

    @property
    def ecode(self) -> int:
        """Its name before version 0.4."""
        return self.error_code

    def parse(self) -> Any:
        return self._values
