# The table of exports: type checkers read it as it stands, and __init__.py imports each name on first use.

from .api import check_gradient as check_gradient
from .api import load as load
from .api import minimize as minimize
from .api import train as train
from .errors import ConvergenceWarning as ConvergenceWarning
from .errors import DataError as DataError
from .errors import DataWarning as DataWarning
from .errors import DivergenceError as DivergenceError
from .errors import ModelFileError as ModelFileError
from .errors import OptionError as OptionError
from .errors import ResourceError as ResourceError
from .errors import SchussError as SchussError
from .estimators import AdditiveClassifier as AdditiveClassifier
from .estimators import AdditiveRegressor as AdditiveRegressor
from .estimators import MLPClassifier as MLPClassifier
from .estimators import MLPRegressor as MLPRegressor
from .estimators import SGDClassifier as SGDClassifier
from .estimators import SGDRegressor as SGDRegressor
from .evaluation.cross_validation import cross_validate as cross_validate
from .experiments.compare import compare as compare
from .experiments.trace import trace as trace
from .experiments.variance import gradient_variance as gradient_variance
from .formulas.losses import Loss as Loss
from .formulas.optimizers import GD as GD
from .formulas.optimizers import SGD as SGD
from .formulas.optimizers import SVRG as SVRG
from .formulas.optimizers import AdaGrad as AdaGrad
from .formulas.optimizers import Adam as Adam
from .formulas.optimizers import AdamW as AdamW
from .formulas.optimizers import Momentum as Momentum
from .formulas.optimizers import Nesterov as Nesterov
from .formulas.optimizers import Optimizer as Optimizer
from .formulas.optimizers import RMSProp as RMSProp
from .formulas.schedules import Constant as Constant
from .formulas.schedules import CosineDecay as CosineDecay
from .formulas.schedules import ExponentialDecay as ExponentialDecay
from .formulas.schedules import InverseDecay as InverseDecay
from .formulas.schedules import PowerDecay as PowerDecay
from .formulas.schedules import StepDecay as StepDecay
from .model.model import Model as Model

__version__: str
