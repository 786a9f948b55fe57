// Transcendentals built from IEEE operations alone, because libm's last bit varies by system.
#pragma once

namespace outsize {

// Natural logarithm of a positive, finite number.
double logarithm(double x);

// For angles up to 2^26 radians.
void sine_cosine(double angle, double& sine, double& cosine);

}  // namespace outsize
