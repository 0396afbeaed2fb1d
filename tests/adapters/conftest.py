import importlib.util

# Without the frameworks, their test modules cannot even be imported.
collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]
