"""Array libraries, `anygemm.Array`, copies to and from devices, and the choice of device for a call."""
