"""The values of the steps that other libraries' columns take. `libraries` says which has which."""
