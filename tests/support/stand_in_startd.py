"""For moments that a real startd does not give on demand, with root's shells for the daemons."""


def stand_in_startd(node, script, starter_script):
    node.write("/run/condor/bin/condor_config_val", "#!/bin/sh\necho /run/address\n", 0o755)
    node.write("/run/address", "<127.0.0.1:9618>\n")
    node.write("/run/starter.sh", starter_script)
    for name in ("condor_startd", "condor_starter"):
        node.output("install", "-D", "/bin/sh", f"/run/condor/sbin/{name}")
    return node.start("/run/condor/sbin/condor_startd", "-c", script)


def answer_as_startd(node, script):
    # Renamed into place, because the daemon may be running the old one.
    node.write("/run/condor/bin/new", f"#!/bin/sh\n{script}\n", 0o755)
    node.sh("mv /run/condor/bin/new /run/condor/bin/condor_status")
