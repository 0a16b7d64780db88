"""Reading the models of each family: what they compute, and where their files hold each weight."""
