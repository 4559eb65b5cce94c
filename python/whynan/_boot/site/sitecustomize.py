"""Found through the PYTHONPATH that `whynan run` sets. Any Python must be able to run this file.

It starts whynan, removes its own traces, and hands on to the `sitecustomize` that it hid.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
_folder = os.environ.get("WHYNAN_RUN_FOLDER")

if _folder and "_whynan_boot" not in sys.modules:
    try:
        _package = sys.modules["_whynan_boot"] = type(sys)("_whynan_boot")
        _package.__path__ = [os.path.dirname(_here)]
        __import__("_whynan_boot.startup")
    except Exception as _error:
        _facts = {"python": sys.executable or "", "load_error": repr(_error)}
        _journal = os.path.join(_folder, "journal")
        if os.access(_journal, os.W_OK):
            with open(_journal, "a") as _file:
                _file.write("\n" + str(os.getpid()) + " facts " + repr(_facts) + "\t\n")

# Python 2 clears the globals of a module that nothing refers to.
_this_module = sys.modules.pop("sitecustomize")
# If there is no other one, `site` takes the ImportError to mean just that, and stays silent.
__import__("sitecustomize")
