from .data.critiques import critique as critique
from .data.formats import export_data as export_data
from .data.teacher import label_pool as label_pool
from .data.validation import check_data as check_data
from .exporter import export as export
from .pipeline import fit as fit
from .public import pull as pull
