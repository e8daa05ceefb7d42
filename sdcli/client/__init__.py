"""`--server`: stand-ins for the engines, which send the work to `sdcli serve`. They import nothing slow."""
