"""The arithmetic: one interface, with a torch back end and a C++ one."""
