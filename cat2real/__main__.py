from cat2real.commands.console import launch

launch()
