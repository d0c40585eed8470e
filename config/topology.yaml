# The config of `nodemark worker --topology`. NFD's nfd-topology-updater.conf loads unchanged.
#
# The worker reloads this file when it changes. After a bad edit, the last good config stays in
# force, even across a restart. An edit is also bad if it adds an unknown key or empties the file:
# write {} to get the defaults.

# Resources to leave out of every zone, listed under a node's name or under "*" for all nodes. The
# star must be quoted. Both lists apply to a node.
#
# excludeList:
#   "*": [hugepages-2Mi]
#   worker-7: [memory, example.com/nic]
excludeList: {}
