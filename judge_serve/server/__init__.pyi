from .launcher import Server as Server
from .launcher import serve as serve
from .limits import ServerLimits as ServerLimits
