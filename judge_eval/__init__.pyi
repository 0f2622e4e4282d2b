from .audits import audit as audit
from .benchmark import bench as bench
from .cascades import choose_cascade as choose_cascade
from .estimates import estimate as estimate
from .gates import gate as gate
from .labeling import review as review
from .ranking import rank as rank
from .refinement import refine as refine
