from tests.run_fixtures import in_a_fresh_folder, recipe, two_layers  # noqa: F401
