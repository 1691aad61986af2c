from cat2real.commands.launcher import main

main()
