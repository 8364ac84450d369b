"""When bulk copies and wgmma are sure to be done with their buffers."""
