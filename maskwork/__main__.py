from maskwork.launcher.cli import main

main()
