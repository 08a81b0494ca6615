"""From PyTorch functions to an artifact: `pipeline` lists the stages. Private."""
