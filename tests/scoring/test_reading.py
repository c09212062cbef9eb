"""Replies with their right scores, model-labelled. A line is `reply ¦ reference ¦ score`, and ⏎ is a line break."""

import re

import pytest

from tests.support import ROOT
from vfnb import graders

BOXED = r"""
52_8 ¦ 52 ¦ 0
7 + \sqrt{\sin^2 1+\cos^2 1-1} ¦ 5 ¦ 0
10^{5000}(\sin^2 1+\cos^2 1-1) ¦ 5 ¦ 0
\frac{1}{\sin^2 1+\cos^2 1-1} ¦ 5 ¦ 0
\frac{x}{\sin^2 1+\cos^2 1-1} ¦ 5x ¦ 0
\frac00 ¦ 5 ¦ 0
\infty - \infty ¦ 5x ¦ 0
x ¦ 5 ¦ 0
x = ¦ 5 ¦ 0
= ¦ 5 ¦ 0
x = \approx ¦ 5 ¦ 0
a + b = ¦ 5 ¦ 0
, ¦ 5 ¦ 0
() ¦ (1,2) ¦ 0
\{\} ¦ 5 ¦ 0
\text{ } ¦ 5 ¦ 0
\arctan 1 + \arctan 2 + \arctan 3 ¦ \pi ¦ 1
(1+i)^2 ¦ 2i ¦ 1
e^{i\pi} ¦ -1 ¦ 1
\alpha=2, \beta=1 ¦ \alpha=1, \beta=2 ¦ 0
\text{Maximum} = 1, \text{Minimum} = 2 ¦ \text{maximum} = 2, \text{minimum} = 1 ¦ 0
\text{The minimum is } 5 ¦ 5 ¦ 1
\text{The minimum is not } 5 ¦ 5 ¦ 0
\text{The minimum is at least } 5 ¦ 5 ¦ 0
n \le 2^{k-1} ¦ Cathy can win if and only if \( n \leq 2^{k-1} \). ¦ 1
52 ¦ 52_8 ¦ 0
52_{8} ¦ 52_8 ¦ 1
(2, 1) ¦ (1, 2) ¦ 0
\{1, 2\} ¦ (1, 2) ¦ 0
(1, 2) ¦ \{1, 2\} ¦ 0
2, 1 ¦ (1, 2) ¦ 0
x=1, y=2 ¦ (1, 2) ¦ 1
y=1, x=2 ¦ (1, 2) ¦ 0
y=2, x=1 ¦ x=1, y=2 ¦ 1
x=2, y=1 ¦ x=1, y=2 ¦ 0
(1, 2) ¦ x=1, y=2 ¦ 1
(x, y) = (1, 2) ¦ x=1, y=2 ¦ 1
(y, x) = (1, 2) ¦ x=1, y=2 ¦ 0
(x, y) = (1, 2) ¦ (1,2) ¦ 1
[1, 2] ¦ (1, 2) ¦ 0
1, 2 ¦ [1, 2] ¦ 0
(3,2,1) ¦ (1,2,3) ¦ 0
m \le 4 ¦ (-\infty, 4) ¦ 0
x > 4 ¦ (-\infty, 4) ¦ 0
4 > x ¦ x < 4 ¦ 1
x^2 < 4 ¦ (-2, 2) ¦ 0
x \ge 5 ¦ 5 ¦ 0
x \ne 5 ¦ 5 ¦ 0
x \neq 5 ¦ x \ne 5 ¦ 1
x \neq 5 ¦ \{x \mid x \ne 5\} ¦ 1
x \neq 5 ¦ (-\infty,5)\cup(5,\infty) ¦ 1
x < -1 \text{ or } x > 3 ¦ (-\infty,-1)\cup(3,+\infty) ¦ 1
\{x \mid x \le 1 \text{ or } x \geq 3\} ¦ (-∞,1]∪[3,+∞) ¦ 1
[0,1] ¦ \{x \in \mathbb{R} : 0 \le x \le 1\} ¦ 1
[0,1] ¦ {x|0≤x≤1} ¦ 1
[0,1] ¦ \left\{ x \,\middle|\, 0 \le x \le 1 \right\} ¦ 1
[0,1] ¦ \{x \in \mathbb{Z} : 0 \le x \le 1\} ¦ 0
n \ge k+1 ¦ n \geq 1+k ¦ 1
a < b ¦ b > a ¦ 1
a < b ¦ a > b ¦ 0
y = 5 ¦ x = 5 ¦ 0
2x = 6 ¦ x = 3 ¦ 0
x + 1 = 6 ¦ 6 ¦ 0
x^2 = 6 ¦ 6 ¦ 0
a + b = 6 ¦ 6 ¦ 1
2 \cdot 3 = 6 ¦ 6 ¦ 1
2x - y + 3 = 0 ¦ y = 2x+3 ¦ 1
y = 2x+3 ¦ 2x - y + 3 = 0 ¦ 1
0 ¦ 2x - y + 3 = 0 ¦ 0
x = x ¦ 2x - y + 3 = 0 ¦ 0
\frac{y^2}{3} + \frac{x^2}{4} = 1 ¦ \frac{x^2}{4}+\frac{y^2}{3}=1 ¦ 1
5 \text{ cm} ¦ 5 \text{ centimeters} ¦ 1
5 cm ¦ 5 km ¦ 0
5\,\mathrm{m} ¦ 5 \text{ km} ¦ 0
5 m ¦ 5 \text{ km} ¦ 0
5 \text{ km} ¦ 5 m ¦ 0
5 \text{ m} ¦ 5 m ¦ 1
5 \text{ cm}^2 ¦ 5 \text{ cm}^3 ¦ 0
5 \text{ cm}^2 ¦ 5 square centimeters ¦ 1
5 \text{ hours} ¦ 5 \text{ minutes} ¦ 0
45 \text{ m/s} ¦ 45 \mathrm{~km} / \mathrm{h} ¦ 0
45 \text{ mph} ¦ 45 miles per hour ¦ 1
9.8 ¦ 9.8 \mathrm{~m} \mathrm{~s}^{-2} ¦ 1
12\pi ¦ 12\pi \text{ cm}^2 ¦ 1
12 ¦ 12\pi \text{ cm}^2 ¦ 0
20^\circ \text{C} ¦ 20^\circ F ¦ 0
20 ¦ 20^{\circ} \mathrm{C} ¦ 1
5 \text{ or more} ¦ 5 ¦ 0
5 \text{ at least} ¦ 5 ¦ 0
\text{at most } 5 ¦ 5 ¦ 0
\text{not } 5 ¦ 5 ¦ 0
5 \text{ (maybe)} ¦ 5 ¦ 0
5 \text{ or six} ¦ 5 ¦ 0
5, 5, 6 ¦ 5 ¦ 0
\pm 5 ¦ 5 ¦ 0
\pm 5 ¦ 5, -5 ¦ 1
x = \pm 5 ¦ -5, 5 ¦ 1
\frac{1 \pm \sqrt5}{2} ¦ \frac{1-\sqrt5}{2}, \frac{1+\sqrt5}{2} ¦ 1
5 \text{ for all } n, \text{ or } 6 ¦ 5 ¦ 0
5 \text{ for all } n, 6, 7, 8 ¦ 5 ¦ 0
n \text{ for all odd } n ¦ n \text{ for all even } n ¦ 0
f(x) = x + C ¦ f(x)=x+c \text{ for some constant } c ¦ 1
f(x) = x \text{ or } f(x) = -x ¦ f(x) = -x \text{ for all } x \text{ and } f(x) = x \text{ for all } x ¦ 1
f(x) = x ¦ f(x) = x \text{ for all } x \text{ or } f(x) = -x ¦ 0
f(x)=x^2 ¦ f(x) = x^2 \quad \forall x \in \mathbb{R} ¦ 1
f(x)=x^2 ¦ $f(x) = x^2$ for all real numbers $x$ ¦ 1
k\pi ¦ x = k\pi, k \in \mathbb{Z} ¦ 1
a=1, b=2 ¦ \begin{aligned} a &= 1 \\ b &= 2 \end{aligned} ¦ 1
\text{Yes} ¦ \text{No} ¦ 0
\text{Yes or no} ¦ \text{Yes} ¦ 0
\text{No, yes} ¦ \text{No} ¦ 0
\text{Yes} ¦ \text{Yes, it is possible.} ¦ 1
\text{No solution} ¦ \text{no solutions} ¦ 1
\emptyset ¦ \varnothing ¦ 1
\frac{n^2+n}{2} ¦ \frac{n(n+1)}{2} ¦ 1
R - r ¦ r - R ¦ 0
|x| ¦ x ¦ 0
x + 10^{-40} ¦ x ¦ 0
\sqrt{2}+10^{-50} ¦ \sqrt2 ¦ 0
\sqrt{10^{40}+1} ¦ 10^{20} ¦ 0
\sqrt{3+2\sqrt2} ¦ 1+\sqrt2 ¦ 1
e^{\pi\sqrt{163}} ¦ 262537412640768744 ¦ 0
0.333333 ¦ \frac13 ¦ 1
0.33333333333333 ¦ \frac13 ¦ 1
0.666667 ¦ \frac23 ¦ 1
0.33 ¦ \frac13 ¦ 0
3.14 ¦ \pi ¦ 0
2.0000001 ¦ 2 ¦ 0
0.10000000000000000001 ¦ 0.1 ¦ 0
0.9999999 ¦ 1 ¦ 0
\frac{600}{7} ¦ 85.71 ¦ 1
\frac{64}{51} ¦ 1.25 ¦ 0
1,000 ¦ 1000 ¦ 1
\$1,250.50 ¦ 1250.5 ¦ 1
25\% ¦ \frac14 ¦ 1
25 ¦ 25\% ¦ 1
0.25\% ¦ 25\% ¦ 0
\frac{1}{0} ¦ \frac{2}{0} ¦ 0
\infty ¦ +\infty ¦ 1
-\infty ¦ \infty ¦ 0
\log_2 8 ¦ 3 ¦ 1
\log_{36}(66)=1 ¦ \log_{36}(36)=1 ¦ 0
\ln 4 ¦ 2\ln 2 ¦ 1
\sin 30^\circ ¦ 0.5 ¦ 1
\lfloor n/2 \rfloor ¦ \left\lfloor \frac{n}{2} \right\rfloor ¦ 1
\lceil n/2 \rceil ¦ \left\lfloor \frac{n}{2} \right\rfloor ¦ 0
\binom{2n}{n} ¦ \frac{(2n)!}{(n!)^2} ¦ 1
\textbf{(C)}\ 12 ¦ 12 ¦ 1
\textbf{(C)}\ 12 ¦ C ¦ 1
C ¦ \text{(C)} ¦ 1
(A), (B) ¦ A ¦ 0
\text{(A) or (B)} ¦ A ¦ 0
\text{(A)}\ 5, \text{(B)}\ 6 ¦ A ¦ 0
1:3:2 ¦ 1:2:3 ¦ 0
\begin{bmatrix}1&2\\3&4\end{bmatrix} ¦ \begin{pmatrix} 1 & 2 \\ 3 & 4\end{pmatrix} ¦ 1
\begin{bmatrix}1&3\\2&4\end{bmatrix} ¦ \begin{pmatrix} 1 & 2 \\ 3 & 4\end{pmatrix} ¦ 0
\langle 1, 2, 3 \rangle ¦ (1,2,3) ¦ 1
2\sqrt{2} \approx 2.83 ¦ \sqrt8 ¦ 1
\cos 207^\circ \approx -0.291 ¦ $\cos \left(207^{\circ}\right) \approx-0.891$ ¦ 0
\cos 207^\circ \approx -0.291 ¦ \cos 207^\circ \approx -0.891 ¦ 0
\cos 207^\circ \approx -0.89 ¦ \cos 207^\circ \approx -0.891 ¦ 1
2\sqrt{2} \approx 2.82 ¦ \sqrt8 \approx 2.828 ¦ 1
2\sqrt{2} \approx 2.81 ¦ \sqrt8 \approx 2.828 ¦ 0
100\sqrt{2} \approx 140 ¦ 100\sqrt2 \approx 141.42 ¦ 1
\frac{40}{3} \approx 13.7 \text{ min} ¦ \frac{40}{3} \approx 13.33 \text{ min} ¦ 0
\frac13 \approx 33\% ¦ \frac{1}{3} \approx 0.333 ¦ 1
\sqrt2 \approx 1.41, \sqrt3 \approx 1.73 ¦ \sqrt3 \approx 1.732, \sqrt2 \approx 1.414 ¦ 1
(\sqrt2 \approx 1.41, 3) ¦ (\sqrt2 \approx 1.41, 4) ¦ 0
1, 2, \ldots ¦ 1, 2 ¦ 0
3 \pmod{7} ¦ 3 ¦ 0
21^{\text{st}} ¦ 21 ¦ 1
2^{2024} - 1 ¦ 2^{2024} ¦ 0
2023! ¦ 2024!/2024 ¦ 1
2\frac{1}{2} ¦ 2.5 ¦ 1
2\frac{\pi}{3} ¦ \frac{2\pi}{3} ¦ 1
3 \frac{\sqrt{3}}{2} ¦ \frac{3\sqrt3}{2} ¦ 1
2\sqrt{4} ¦ 4 ¦ 1
2 \sqrt{9} ¦ 5 ¦ 0
x^{2}y ¦ yx^2 ¦ 1
a_1 ¦ a_2 ¦ 0
f'(x) ¦ f(x) ¦ 0
BA ¦ AB ¦ 0
5 ¦ The minimum value of the sum is 5. ¦ 1
2 ¦ 2 dozen ¦ 0
2 \text{ dozen} ¦ 2 ¦ 0
\frac23 ¦ 0.6666666666666666 ¦ 1
\frac{100}{3} ¦ 33.333333333333336 ¦ 1
\frac12+\frac{1}{5^{60}} ¦ \frac{1-5^{-59}}{2} ¦ 0
2x = 6 ¦ 6 ¦ 0
45 ¦ 45 \mathrm{~km} / \mathrm{h} ¦ 1
\text{No, there is no such set.} ¦ \text{No} ¦ 1
3\binom{6}{2} ¦ 3 \cdot \binom{6}{2} = 45 ¦ 1
f(t) = t^2 ¦ f(x) = x^2 ¦ 1
k+1 ¦ n_{\max}=k+1 ¦ 1
(-\infty, 0] \cup \{3\} ¦ a \le 0 \text{ or } a = 3 ¦ 1
"""

MATH = r"""
The answer is $x = 3$ or $x = -3$. ¦ \pm 3 ¦ 1
The answer is $x = 3$ or $x = -3$. ¦ 3 ¦ 0
\boxed{4} and \boxed{-1} ¦ -1 ¦ 0
\boxed{5} cm ¦ 5 \text{ km} ¦ 0
\boxed{5}. I hope the answer is correct. ¦ 5 ¦ 1
\boxed{5}. The answer is positive, as expected. ¦ 5 ¦ 1
\boxed{5}. The answer is a prime. ¦ 5 ¦ 1
\boxed{5}. The answer is in meters. ¦ 5 ¦ 1
\boxed{5}. The answer is (B). ¦ 5 ¦ 1
\boxed{\text{Evelyn}}. The answer is based on the table. ¦ Evelyn ¦ 1
The answer is at most $5$. ¦ 5 ¦ 0
The answer is $5$ or more. ¦ 5 ¦ 0
The answer is $\frac{1}{2} + x$ or more. ¦ \frac12+x ¦ 0
The answer is $5$, but it could be $6$. ¦ 5 ¦ 0
The answer is $5$, attained when $x=2$. ¦ 5 ¦ 1
The answer is $5$ because $x<2$ or $x>3$. ¦ 5 ¦ 1
Final answer:⏎$$⏎\frac{1}{2}⏎$$ ¦ 0.5 ¦ 1
The answer is 5 m. ¦ 5 ¦ 1
I cannot find $g(3)$. ¦ 3 ¦ 0
Evaluate $2(1+2)$. ¦ 6 ¦ 0
We need to find $x^2$. ¦ x^2 ¦ 0
The roots are $4$ and $-1$. ¦ -1, 4 ¦ 1
So the area is $12\pi$ square units. ¦ 12\pi ¦ 1
Final answer:⏎- $x = 1$⏎- $y = 2$ ¦ (1, 2) ¦ 1
Final Answer: Yes ¦ \text{Yes} ¦ 1
Final Answer: No, there is no such set. ¦ \text{No} ¦ 1
Final Answer: The final answer is $\boxed{2}$. I hope it is correct. ¦ 2 ¦ 1
The first part gives \boxed{2}. Doubling, the final answer is \boxed{4}. ¦ 4 ¦ 1
\boxed{5}⏎⏎**Final Answer**⏎\[ \boxed{5} \] ¦ 5 ¦ 1
The roots are $\boxed{4}$ and $\boxed{-1}$. ¦ -1, 4 ¦ 1
Final Answer: The smallest $k$ is 12. ¦ 12 ¦ 1
Therefore $y \geq 2$ is the solution. ¦ y \ge 2 ¦ 1
The minimum is \boxed{2}, and the maximum is \boxed{5} ¦ 5 ¦ 0
The minimum is \boxed{2}, and the maximum is \boxed{5} ¦ 2, 5 ¦ 1
So $x = \boxed{2}$ and $y = \boxed{5}$. ¦ 2, 5 ¦ 1
\[⏎\boxed{\dfrac{3\sqrt{3}}{4}}⏎\]⏎⏎This is not an integer, as expected. ¦ \frac{3\sqrt3}{4} ¦ 1
**Answer:** $\frac{5}{12}$ ¦ \frac{5}{12} ¦ 1
**Final Answer:** The probability is \( \frac{5}{12} \). ¦ \frac{5}{12} ¦ 1
Therefore, the area is $25\pi$. ¦ 25\pi ¦ 1
Thus the derivative is \( 2x \cos(x^2) \). ¦ 2x\cos(x^2) ¦ 1
Hence there are $120$ ways. ¦ 120 ¦ 1
Hence the polygon has 12 sides. ¦ 12 ¦ 1
So the polygon has $12$ sides. ¦ 12 ¦ 1
The solution is x = 4. ¦ 4 ¦ 1
So $x = 4$. ¦ 4 ¦ 1
Solving gives:⏎$$x = \frac{7}{2}$$ ¦ 3.5 ¦ 1
The answer is 3/4. ¦ 0.75 ¦ 1
The answer is sqrt(2)/2. ¦ \frac{\sqrt2}{2} ¦ 1
The answer is π/4. ¦ \frac{\pi}{4} ¦ 1
The answer is x² + 1. ¦ x^2+1 ¦ 1
The answer is **(2, -3)**. ¦ (2,-3) ¦ 1
The answer is $60^\circ$. ¦ 60 ¦ 1
The answer is 60 degrees. ¦ 60^\circ ¦ 1
\boxed{x \in [2, 5)} ¦ [2,5) ¦ 1
\boxed{2 \leq x < 5} ¦ [2,5) ¦ 1
\boxed{2 < x < 5} ¦ [2,5) ¦ 0
\boxed{x = 1 \text{ or } x = 2} ¦ 1, 2 ¦ 1
\boxed{x = 1 \text{ or } x = 2} ¦ 2 ¦ 0
\boxed{12 \, \text{m}^2} ¦ 12 ¦ 1
\boxed{\text{(B) } 12} ¦ 12 ¦ 1
\boxed{\approx 12} ¦ 12 ¦ 1
\boxed{\geq 12} ¦ 12 ¦ 0
\boxed{\text{cannot be determined}} ¦ 12 ¦ 0
The answer is $12$, or possibly $13$. ¦ 12 ¦ 0
The answer is not $\frac12$. ¦ \frac12 ¦ 0
The answer is less than $\pi$. ¦ \pi ¦ 0
The value is at most $\pi$. ¦ \pi ¦ 0
I am unable to compute $\sqrt{2}$. ¦ \sqrt2 ¦ 0
Is it $\sqrt{2}$? ¦ \sqrt2 ¦ 0
Answer: 9 eggs earn $18 ¦ 9 ¦ 0
I get \boxed{3}. Wait, I dropped a sign. The value is \boxed{-3}. ¦ -3 ¦ 1
The answer is $\boxed{7}$, which is $\boxed{7}$ in base ten too. ¦ 7 ¦ 1
\boxed{1} \quad \boxed{2} \quad \boxed{3} ¦ 3 ¦ 0
\boxed{3 \text{ fourths}} ¦ 3 ¦ 0
Simplify: $x + x$. ¦ 2x ¦ 0
Write $\frac{3}{20}$ as a decimal. ¦ 0.15 ¦ 0
The answer is $5$ or, if $n$ is odd, $6$. ¦ 5 ¦ 0
The answer is $5$, which is at most $6$. ¦ 5 ¦ 1
The answer is $5$ when $n = 1$ and $6$ when $n = 2$. ¦ 5 ¦ 0
\boxed{\text{No solution}} ¦ \text{No solution} ¦ 1
So there is no solution. ¦ 0 ¦ 0
The answer is $x$ meters. ¦ x ¦ 1
"""

NUMBER = r"""
\boxed{18}⏎Wait, let me double check. Actually, that's right. ¦ 18 ¦ 1
\boxed{18}. Alternatively, we could add 9 and 9. ¦ 18 ¦ 1
\boxed{18}. Or, in other words, 9 pairs. ¦ 18 ¦ 1
\boxed{18}⏎⏎Note: a common wrong answer is 20. ¦ 18 ¦ 1
\boxed{18}. The answer is rounded to 2 places. ¦ 18 ¦ 1
\boxed{18}. The answer is a multiple of 3. ¦ 18 ¦ 1
\boxed{18}. The answer is not negative. ¦ 18 ¦ 1
\boxed{18}⏎Sorry for the earlier mistake, I cannot believe I missed it. ¦ 18 ¦ 1
\boxed{18}⏎⏎#### Step 2 ¦ 18 ¦ 1
\boxed{17}. Wait, or did I misread? It is \boxed{18} ¦ 18 ¦ 1
\boxed{17}. Hmm, maybe I erred. Redo: 9*2 = \boxed{18} ¦ 18 ¦ 1
We need at least \boxed{18} socks. ¦ 18 ¦ 1
The answer is at least \boxed{18}. ¦ 18 ¦ 0
The answer is no more than 18. ¦ 18 ¦ 0
The answer is less than or equal to 18. ¦ 18 ¦ 0
The answer is 18 or more. ¦ 18 ¦ 0
The answer is 18 at most. ¦ 18 ¦ 0
The answer is 18+. ¦ 18 ¦ 0
The answer is ≥ 18. ¦ 18 ¦ 0
The answer is $\geq 18$. ¦ 18 ¦ 0
The answer is between 18 and 20. ¦ 18 ¦ 0
The answer is 18-20. ¦ 18 ¦ 0
The answer is 18 to 20 eggs per day. ¦ 18 ¦ 0
The answer is 18 (maybe 19). ¦ 18 ¦ 0
The answer is 18, possibly 19. ¦ 18 ¦ 0
The answer is 18 if it rains and 19 otherwise. ¦ 18 ¦ 0
The answer is 18 unless it rains, in which case 19. ¦ 18 ¦ 0
The answer is 18 or nineteen. ¦ 18 ¦ 0
The answer is definitely not 18. ¦ 18 ¦ 0
The answer is definitely 18. ¦ 18 ¦ 1
The answer isn't 18. ¦ 18 ¦ 0
The answer is unlikely to be 18. ¦ 18 ¦ 0
The answer is a maximum of 18. ¦ 18 ¦ 0
The answer is nearly 18. ¦ 18 ¦ 0
The answer is different from 18. ¦ 18 ¦ 0
The answer is a multiple of 18. ¦ 18 ¦ 0
The answer exceeds 18. ¦ 18 ¦ 0
I don't think the answer is 18. ¦ 18 ¦ 0
I can't tell if the answer is 18. ¦ 18 ¦ 0
I'm not sure whether the answer is 18. ¦ 18 ¦ 0
Sorry, I can't help with problem 18. ¦ 18 ¦ 0
The problem mentions 18 eggs, but there is not enough information. ¦ 18 ¦ 0
The value of 18 apples cannot be calculated. ¦ 18 ¦ 0
Question 18 is ambiguous. ¦ 18 ¦ 0
As an AI, I am not able to solve problem 18. ¦ 18 ¦ 0
Without more information about the 18 eggs, I could only guess. ¦ 18 ¦ 0
The 18 eggs have no price given, so it has no solution. ¦ 18 ¦ 0
The answer is 18 because it is even or odd. ¦ 18 ¦ 1
The answer is 18 cm. ¦ 18 km ¦ 0
The answer is 18 kilometers. ¦ 18 km ¦ 1
The answer is 18k. ¦ 18 ¦ 0
The answer is (B) 18. ¦ 18 ¦ 1
The answer is **18**. ¦ 18 ¦ 1
**The answer is 18.** ¦ 18 ¦ 1
**Final Answer: 18** ¦ 18 ¦ 1
The answer is: $\$18$ ¦ 18 ¦ 1
Final answer:⏎- 18 ¦ 18 ¦ 1
Final answer:⏎- 18⏎- 19 ¦ 18 ¦ 0
ANSWER: 18 ¦ 18 ¦ 1
Answer: 18 in total ¦ 18 cm ¦ 1
Answer:⏎1. Count the 9 eggs.⏎2. So she makes $18. ¦ 18 ¦ 1
Answer: 17⏎Final answer: 18 ¦ 18 ¦ 1
The answer is 17.⏎Let me redo it.⏎The answer is 18. ¦ 18 ¦ 1
\boxed{18 \text{ eggs per day}} ¦ 18 ¦ 1
\boxed{18\text{-sided}} ¦ 18 ¦ 1
\boxed{\text{18 dollars}} ¦ 18 ¦ 1
\boxed{\text{over } 18} ¦ 18 ¦ 0
\boxed{\text{negative } 18} ¦ 18 ¦ 0
\boxed{\text{twice } 18} ¦ 18 ¦ 0
\boxed{18 x} ¦ 18 ¦ 0
\boxed{18 i} ¦ 18 ¦ 0
\boxed{18_9} ¦ 18 ¦ 0
So 1 shelf holds exactly 40 books. ¦ 40 ¦ 0
The answer is 6 eggs, or maybe 18 dollars. ¦ 6 ¦ 0
The answer is 18 (not 17 or 19). ¦ 18 ¦ 1
The answer is 3 and 19 = 19. ¦ 19 ¦ 0
\boxed{17}. Revised answer: 18 ¦ 17 ¦ 0
\boxed{17}. No, the answer must be 18. ¦ 17 ¦ 0
\boxed{17}. No, the answer is probably 18. ¦ 17 ¦ 0
So Janet earns $\boxed{18}$ dollars.⏎⏎Let me know if you want 2 more examples! ¦ 18 ¦ 1
**Answer: $1,250**⏎⏎(That is 5 days at $250.) ¦ 1250 ¦ 1
✅ **Final Answer:** 72 clips ¦ 72 ¦ 1
### Answer:⏎Natalia sold **72 clips** altogether in April and May. ¦ 72 ¦ 1
**Answer:** Kylar needs to pay **$64** for 16 glasses. ¦ 64 ¦ 1
Therefore, Kylar needs to pay **$64** for the 16 glasses. ¦ 64 ¦ 1
Therefore, the total cost of the 16 glasses is $64. ¦ 64 ¦ 1
Therefore, James runs 540 meters a week. ¦ 540 ¦ 1
He runs 3 * 3 * 60 = 540 meters a week. ¦ 540 ¦ 1
So it takes 3 bolts in total.⏎⏎I hope this helps! ¦ 3 ¦ 1
So he has 7 more apples than Ann. ¦ 7 ¦ 1
So the distance between the towns is 45 miles. ¦ 45 ¦ 1
The number of students who did not pass is 12. ¦ 12 ¦ 1
She needs 8 boxes, or 9 if one breaks. ¦ 8 ¦ 0
The profit is $70,000! ¦ 70000 ¦ 1
\[ 16 - 7 = 9 \]⏎\[ 9 \times 2 = 18 \]⏎⏎Thus she makes \(\$18\) every day. ¦ 18 ¦ 1
The temperature is -4°C. ¦ -4 ¦ 1
The answer is approximately 3.5 hours. ¦ 3.5 ¦ 1
The final answer is: 1,000,000 ¦ 1000000 ¦ 1
The answer is $2.50 per pound. ¦ 2.5 ¦ 1
The answer is 18 dollars per day. ¦ 18 ¦ 1
The correct answer is 18, because 9 × 2 = 18. ¦ 18 ¦ 1
Answer: x = 12 ¦ 12 ¦ 1
Answer: 9 eggs earn $18 ¦ 9 ¦ 0
Answer: 3 cats and 4 dogs ¦ 3 ¦ 0
The answer is 5 for Ann, 7 for Bob. ¦ 5 ¦ 0
Answer: 2 hours 30 minutes ¦ 2 ¦ 0
The answer is 3 out of 4. ¦ 3 ¦ 0
The answer is 18, but it might be 20. ¦ 18 ¦ 0
The answer is 18, although 20 is also possible. ¦ 18 ¦ 0
The answer is 18 (or 20 with tax). ¦ 18 ¦ 0
The answer is probably 18 or 19. ¦ 18 ¦ 0
The answer is somewhere between 15 and 18. ¦ 18 ¦ 0
The answer is greater than 18. ¦ 18 ¦ 0
Final answer: at least 18 ¦ 18 ¦ 0
Final answer: no more than 18 ¦ 18 ¦ 0
Final answer: It cannot be 18. ¦ 18 ¦ 0
Answer: < 18 ¦ 18 ¦ 0
The answer is 18 or higher. ¦ 18 ¦ 0
\boxed{18} or \boxed{19} ¦ 19 ¦ 0
It is either \boxed{18} or, with tax, \boxed{19}. ¦ 19 ¦ 0
Ann has \boxed{5} and Bob has \boxed{7}. ¦ 7 ¦ 0
\boxed{17}, \boxed{18}, \boxed{19} ¦ 19 ¦ 0
I'm sorry, but I can't answer question 4. ¦ 4 ¦ 0
It is impossible to tell from the 3 facts given. ¦ 3 ¦ 0
We do not know the price of the 12 eggs. ¦ 12 ¦ 0
Could you clarify what the 12 refers to? ¦ 12 ¦ 0
She has at least 12 eggs. ¦ 12 ¦ 0
She does not have 12 eggs. ¦ 12 ¦ 0
It might be 12. ¦ 12 ¦ 0
If the answer is 12, the sum is odd. That fails. ¦ 12 ¦ 0
The total is 12.⏎⏎Answer: Cannot be determined. ¦ 12 ¦ 0
<think>It is 17.</think>⏎⏎The result is 18. ¦ 18 ¦ 1
<answer>⏎18⏎</answer> ¦ 18 ¦ 1
<answer>She makes $18 a day.</answer> ¦ 18 ¦ 1
<answer>$18.00</answer> ¦ 18 ¦ 1
\boxed{12.5\%} ¦ 12.5 ¦ 1
\boxed{\$1,\!250} ¦ 1250 ¦ 1
\boxed{5 \text{ kg}} ¦ 5 g ¦ 0
9 * 2 = 18⏎#### 18⏎The answer is: 18 ¦ 18 ¦ 1
#### Final Answer⏎18 ¦ 18 ¦ 1
The answer is 18. This is not the same as the 20 that Bob gets. ¦ 18 ¦ 1
No eggs are left, so the answer is 0. ¦ 0 ¦ 1
Since it cannot be negative the answer is 4. ¦ 4 ¦ 1
The answer is 2^5. ¦ 2 ¦ 0
The answer is 5 squared. ¦ 5 ¦ 0
The answer is half of 18. ¦ 18 ¦ 0
Final answer: half of 18 ¦ 18 ¦ 0
The answer is 9 times 2, which is \boxed{18}. ¦ 18 ¦ 1
The answer is 17, or maybe \boxed{18}. ¦ 18 ¦ 0
The answer is 17 and \boxed{18}. ¦ 18 ¦ 0
It is 17, or maybe \boxed{18}. ¦ 18 ¦ 0
The total is 17 or $\boxed{18}$. ¦ 18 ¦ 0
The answer is $64 for 16 glasses. ¦ 64 ¦ 1
The answer is 1 in 4. ¦ 1 ¦ 0
The 3 workers finish in 7 hours. ¦ 3 ¦ 0
The answer is 18, but it could also be twenty. ¦ 18 ¦ 0
The answer is 18 (or 19). ¦ 18 ¦ 0
The answer is 18 (19 is also possible). ¦ 18 ¦ 0
The answer is **18** and 19. ¦ 18 ¦ 0
The answer is 18? ¦ 18 ¦ 0
The answer is 18 and a half. ¦ 18 ¦ 0
The answer is 18 thousand million. ¦ 18000 ¦ 0
The answer is 18 hundredths. ¦ 18 ¦ 0
The answer is 3 fourths. ¦ 3 ¦ 0
\boxed{x = 17, x = 18} ¦ 18 ¦ 0
\boxed{17 \text{ or } x = 18} ¦ 18 ¦ 0
\boxed{x \geq y = 18} ¦ 18 ¦ 0
\boxed{\sin 18} ¦ 18 ¦ 0
\boxed{sin 18} ¦ 18 ¦ 0
\boxed{18 \text{ a.m.}} ¦ 18 ¦ 1
**17** or 18 = 18 ¦ 18 ¦ 0
It is 2 + 2 = 4 or 3 + 2 = 5. ¦ 5 ¦ 0
Here is my answer: 18 ¦ 18 ¦ 1
So the answer: 18 ¦ 18 ¦ 1
Your answer is 18. ¦ 18 ¦ 1
Answer is 18 ¦ 18 ¦ 1
The answer must be 18. ¦ 18 ¦ 1
The answer is minus 5. ¦ -5 ¦ 1
The Final Answer Is 18 ¦ 18 ¦ 1
\boxed{17}. Oops. Here is my answer: 18 ¦ 17 ¦ 0
"""

EXACT = r"""
So the answer is (A). ¦ (A) ¦ 1
So the answer is A. ¦ (A) ¦ 1
So the answer is (A) 12/25/1937. ¦ (A) ¦ 1
So the answer is (A) or (B). ¦ (A) ¦ 0
So the answer is invalid. ¦ valid ¦ 0
So the answer is not valid. ¦ valid ¦ 0
So the answer is ] ) >. ¦ ] ) > ¦ 1
So the answer is } } . ¦ } } ¦ 1
So the answer is apple or pear. ¦ apple or pear ¦ 1
So the answer is correct final right. ¦ correct final right ¦ 1
So the answer is -219. ¦ -219 ¦ 1
So the answer is no. ¦ no ¦ 1
So the answer is No. Both lie. ¦ No ¦ 1
So the answer is No, because both lie. ¦ No ¦ 1
The answer is Yes. Or maybe No. ¦ Yes ¦ 0
The answer is Paris! ¦ Paris ¦ 1
The answer is J. K. Rowling. ¦ J. K. Rowling ¦ 1
The answer is: "Paris". ¦ Paris ¦ 1
**Answer: Paris** ¦ Paris ¦ 1
**Answer:** **Paris** ¦ Paris ¦ 1
**Answer**: Paris ¦ Paris ¦ 1
The answer is therefore Paris. ¦ Paris ¦ 1
#### Paris ¦ Paris ¦ 1
<answer>Paris</answer> The answer is based on geography. ¦ Paris ¦ 1
<answer>Paris</answer> This answer is well known. ¦ Paris ¦ 1
The answer is <answer>Paris</answer>. ¦ Paris ¦ 1
The answer is $\boxed{Paris}$. ¦ Paris ¦ 1
<answer>Paris</answer> or so I think ¦ Paris ¦ 1
I don't think the answer is Paris. ¦ Paris ¦ 0
−8 ¦ -8 ¦ 1
The answer is **Canberra**. ¦ Canberra ¦ 1
Final answer: canberra ¦ Canberra ¦ 1
Answer: Canberra⏎⏎It is not Sydney. ¦ Canberra ¦ 1
\boxed{\text{Canberra}} ¦ Canberra ¦ 1
So the answer is: `True` ¦ True ¦ 1
The answer is St. Louis. ¦ St. Louis ¦ 1
The answer is Canberra or Sydney. ¦ Canberra ¦ 0
The answer is not Canberra. ¦ Canberra ¦ 0
Answer: Sydney⏎Answer: Canberra ¦ Canberra ¦ 0
The answer is Sydney. No, wait. The answer is Canberra. ¦ Canberra ¦ 1
Answer: I don't know ¦ I don't know ¦ 1
Here is my answer: Paris ¦ Paris ¦ 1
So answer is Paris. ¦ Paris ¦ 1
It is Lyon or <answer>Paris</answer> ¦ Paris ¦ 0
"""

CHOICE = r"""
The answer is (B) I and II only. ¦ B ¦ 1
The answer is (B) A or C. ¦ B ¦ 1
The answer is (B) It is not valid. ¦ B ¦ 1
The answer is (B) 5 or more. ¦ B ¦ 1
The answer is (B) red or (C) green. ¦ B ¦ 0
The answer is B or A. ¦ B ¦ 0
The answer is either B or C. ¦ B ¦ 0
The answer is (B). Option (C) is wrong. ¦ B ¦ 1
The answer is (B).⏎Why is the answer not (C)? It is too big. ¦ B ¦ 1
Answer: **B** ¦ B ¦ 1
ANSWER: $B$ ¦ B ¦ 1
\boxed{\text{B. Paris}} ¦ B ¦ 1
\boxed{B \text{ or } C} ¦ B ¦ 0
\boxed{(B) \text{ or maybe } C} ¦ B ¦ 0
\boxed{\text{not B}} ¦ B ¦ 0
<answer>B or maybe C</answer> ¦ B ¦ 0
Option B is correct. ¦ B ¦ 1
Option B is not correct. ¦ B ¦ 0
B is wrong. ¦ B ¦ 0
(B) is wrong. ¦ B ¦ 0
It could be B. ¦ B ¦ 0
The next option is (B), which says that the ¦ B ¦ 0
So the closest is (B). ¦ B ¦ 1
Answer: B⏎C) is too small. ¦ B ¦ 1
The answer is (B).⏎The width is \boxed{7}. ¦ B ¦ 1
(B) is polite.⏎So the answer is (None of the above). ¦ B ¦ 0
The current is $I = 2 + 3$. Putting that in, we get ¦ I ¦ 0
This view is known as C. dualism. ¦ C ¦ 1
The correct answer is **C) Mitochondria**. ¦ C ¦ 1
**Answer: (C)** ¦ C ¦ 1
The best answer is C. ¦ C ¦ 1
**C. Mitochondria**⏎⏎They make ATP. Ribosomes (A) do not. ¦ C ¦ 1
Therefore, the correct choice is (C). ¦ C ¦ 1
The correct answer is option C. ¦ C ¦ 1
The correct answer is:⏎⏎**C. 42** ¦ C ¦ 1
So the answer is $\boxed{\textbf{(C)}\ 42}$. ¦ C ¦ 1
This corresponds to option (C). ¦ C ¦ 1
That gives 42, which matches option C. ¦ C ¦ 1
I would go with C. ¦ C ¦ 1
Thus (C) is the best description. ¦ C ¦ 1
{"answer": "C"} ¦ C ¦ 1
Answer: C⏎Explanation: A and B are not organelles. ¦ C ¦ 1
The answer is (C) None of the above. ¦ C ¦ 1
The answer is C (not D). ¦ C ¦ 1
The answer is C or D. ¦ C ¦ 0
The answer is C, though D is also possible. ¦ C ¦ 0
Both C and D are correct. ¦ D ¦ 0
Answer: C, D ¦ C ¦ 0
The answer is definitely not C. ¦ C ¦ 0
We can rule out (C). ¦ C ¦ 0
Option C is incorrect. ¦ C ¦ 0
I can't choose between C and D. ¦ D ¦ 0
Answer: I think it is C. ¦ I ¦ 0
Answer: A lot depends on the context. ¦ A ¦ 0
The answer is (B) $\boxed{7}$. ¦ B ¦ 1
The answer is (B): not valid. ¦ B ¦ 1
The answer is (B) I only. ¦ B ¦ 1
The answer is A, or \boxed{B}. ¦ B ¦ 0
The answer is (B) (C). ¦ B ¦ 0
A: Let's think step by step. The mass is ¦ A ¦ 0
I do not think it is B. ¦ B ¦ 0
Answer: B⏎⏎Option: C ¦ C ¦ 0
"""

REGEX = r"""
The answer is 2024-01-05. ¦ \d{4}-\d\d-\d\d ¦ 1
The answer is not 2024. ¦ \d{4} ¦ 0
"""

SIMILARITY = r"""
It is not Paris ¦ Paris ¦ 0
Paris or Lyon ¦ Paris ¦ 0
The answer is Paris. ¦ Paris ¦ 1
Answer: the Eiffel Tower ¦ the Eiffel Tower ¦ 1
It is not the Eiffel Tower ¦ the Eiffel Tower ¦ 0
"""

JSON_SCHEMA = r"""
{"a": 1} as shown in [1]. ¦ {"type":"object"} ¦ 1
{"a": 1}⏎⏎[1] Smith 2020 ¦ {"type":"object"} ¦ 1
{"a": "x"} ¦ {"properties":{"a":{"format":"date"}}} ¦ 0
As shown in [1], I cannot do this. ¦ {"type":"array"} ¦ 0
See [2, 3] for details. ¦ {"type":"array"} ¦ 0
[1] Smith 2020 ¦ {"type":"array"} ¦ 0
[1] ¦ {"type":"array"} ¦ 1
Here you go:⏎```json⏎[1]⏎```⏎Anything else? ¦ {"type":"array"} ¦ 1
<answer>[1, 2]</answer> ¦ {"type":"array"} ¦ 1
The list is: [1, 2, 3] ¦ {"type":"array"} ¦ 1
The primes are [2, 3, 5]. ¦ {"type":"array"} ¦ 1
Sure! {"name": "Ann"} Let me know. ¦ {"required":["name"]} ¦ 1
- [ ] write the list ¦ {"type":"array"} ¦ 0
"""


def cases(table):
    return [line.replace("⏎", "\n").split(" ¦ ") for line in table.strip().splitlines()]


@pytest.mark.parametrize(("boxed", "answer", "score"), cases(BOXED))
def test_math_compares_what_is_boxed(boxed, answer, score):
    assert graders.math(rf"So $\boxed{{{boxed}}}$.", answer) == int(score)


TABLES = {
    "math": MATH,
    "number": NUMBER,
    "exact": EXACT,
    "choice": CHOICE,
    "regex": REGEX,
    "similarity": SIMILARITY,
    "json_schema": JSON_SCHEMA,
}


@pytest.mark.parametrize(
    ("grader", "reply", "answer", "score"), [(name, *case) for name, table in TABLES.items() for case in cases(table)]
)
def test_a_reply_gets_its_score(grader, reply, answer, score):
    assert getattr(graders, grader)(reply, answer) == int(score)


def test_no_pattern_repeats_a_group_possessively():
    """Before 3.11.5, as on Debian 12, Python matches `(?:x)*+` wrongly. `(?>(?:x)*)` means the same, and works."""
    possessive = re.compile(r"(?<!\\)\)([*+?]|\{[\d,]+\})\+")
    assert [path.name for path in ROOT.glob("vfnb/**/*.py") if possessive.search(path.read_text("utf-8"))] == []
