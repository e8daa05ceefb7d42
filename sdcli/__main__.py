from sdcli.commands.app import main

main()
