from runner.models.files import ModelFiles  # ALIAS

describe = ModelFiles.describe
