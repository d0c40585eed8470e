# The config of `nodemark worker --topology`. NFD's nfd-topology-updater.conf loads unchanged.
#
# The worker reloads this file when it changes; after a bad edit the last good config stays, also
# across a restart. An edit is bad too if it brings in an unknown key, or empties the file: write {}
# to get the defaults.

# Resources to leave out of every zone, by the name of a node, or "*" for all nodes. The star needs
# its quotes. A node gets both lists.
#
# excludeList:
#   "*": [hugepages-2Mi]
#   worker-7: [memory, example.com/nic]
excludeList: {}
