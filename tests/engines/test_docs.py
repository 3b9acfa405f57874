from support.docs import run_python_of


def test_the_transformers_example_runs(node):
    run_python_of("docs/transformers.md", node)
