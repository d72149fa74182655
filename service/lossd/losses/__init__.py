"""The plain losses, one family a module, and the means to declare one."""
