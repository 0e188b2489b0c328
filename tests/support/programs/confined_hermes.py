"""The real `hermes` command, which may reach one port on loopback and start nothing but its MCP servers.

    python confined_hermes.py PORT ARGUMENTS...

Left alone it would look for updates, catalogues of models and other servers on this machine.
"""

import os
import sys

PORT = int(sys.argv.pop(1))


def confine(event, arguments):
    if event in ("socket.connect", "socket.sendto") and arguments[1] != ("127.0.0.1", PORT):
        raise ConnectionRefusedError(f"the test allows only 127.0.0.1:{PORT}")
    if event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr") and arguments[0] != "127.0.0.1":
        raise OSError("the test looks up no names")
    if event == "subprocess.Popen":
        program, words = os.fspath(arguments[0]), [os.fspath(word) for word in arguments[1]]
        if program != sys.executable or not words[1].endswith("mcp_stdio_watchdog.py"):
            raise FileNotFoundError("the test starts only MCP servers")
    if event in ("os.system", "os.exec"):
        raise FileNotFoundError("the test starts only MCP servers")


sys.addaudithook(confine)
sys.argv[0] = "hermes"

from hermes_cli.main import main  # noqa: E402

sys.exit(main())
