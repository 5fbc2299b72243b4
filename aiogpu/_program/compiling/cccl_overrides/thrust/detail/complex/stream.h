// Thrust declares the << and >> of <thrust/complex.h> here, for host streams that NVRTC lacks.
