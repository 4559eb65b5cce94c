#pragma once

#include <string_view>

namespace whynan::report {

// Every rule is under `.whynan`, so that a notebook's own page is left alone.
inline constexpr std::string_view kStyleSheet = R"(
.whynan{--page:#fff;--card:#f6f7f9;--ink:#1c2128;--faint:#59626e;--rule:#d5dae1;--red:#c21f2b;
--amber:#8f5f00;--green:#17753a;--blue:#1a5fc4;--band:#d9efdf;color-scheme:light dark;
font:16px/1.5 system-ui,sans-serif;color:var(--ink);background:var(--page);max-width:62rem;
margin:auto;padding:1rem;overflow-wrap:anywhere;text-align:left}
@media(prefers-color-scheme:dark){.whynan{--page:#121212;--card:#1d2025;--ink:#e4e8ee;
--faint:#9aa4b1;--rule:#3a414b;--red:#ff7b80;--amber:#e5b045;--green:#5ecf85;--blue:#7db1ff;
--band:#1f3b29}}
.whynan *{box-sizing:border-box}
.whynan h1{font-size:1.5rem;margin:0}
.whynan h2{font-size:1.15rem;line-height:1.35;margin:.2rem 0 .6rem}
.whynan p{margin:.2rem 0}
.whynan code,.whynan pre{font:.9em/1.45 ui-monospace,Menlo,Consolas,monospace}
.whynan .faint,.whynan dt,.whynan figcaption,.whynan th{color:var(--faint);font-weight:400}
.whynan .failing,.whynan .cause{--tint:var(--red)}
.whynan .incomplete,.whynan .symptom,.whynan .warning{--tint:var(--amber)}
.whynan .healthy{--tint:var(--green)}
.whynan h1 span,.whynan .role{color:var(--tint);font-weight:600}
.whynan section{margin:1.1rem 0}
.whynan .finding{background:var(--card);border-left:4px solid var(--tint);border-radius:6px;
padding:.8rem 1rem}
.whynan .symptom{margin-left:1rem}
.whynan .place{margin:.6rem 0}
.whynan pre{background:var(--page);color:inherit;border:1px solid var(--rule);border-radius:4px;
margin:.2rem 0;padding:.4rem .6rem;white-space:pre-wrap}
.whynan mark{background:none;color:var(--tint);font-weight:700;text-decoration:underline 2px}
.whynan .path{display:flex;flex-wrap:wrap;gap:.4rem;list-style:none;margin:.8rem 0;padding:0}
.whynan .path span{display:inline-block;background:var(--page);border:1px solid var(--rule);
border-radius:1rem;padding:.1rem .7rem}
.whynan .path li+li::before{content:"\2192\a0";color:var(--tint)}
.whynan dl{display:grid;grid-template-columns:max-content 1fr;gap:.25rem .9rem;margin:.6rem 0}
.whynan dt,.whynan dd{margin:0;float:none;width:auto;min-width:0}
.whynan .verified{color:var(--green);font-weight:600}
.whynan summary{cursor:pointer;color:var(--blue)}
.whynan .figures{display:flex;flex-wrap:wrap;gap:0 1rem}
.whynan figure{flex:1 1 18rem;margin:.6rem 0;min-width:0}
.whynan .curve,.whynan .boxes{max-width:32rem}
.whynan figcaption{font-size:.9rem}
.whynan svg{display:block;width:100%;max-height:30rem}
.whynan svg path{fill:none;stroke-linecap:round;stroke-linejoin:round;
vector-effect:non-scaling-stroke}
.whynan svg text{font-size:12px;fill:var(--faint)}
.whynan .grid{stroke:var(--rule)}
.whynan .line{stroke:var(--blue);stroke-width:2}
.whynan .gap{stroke:var(--red);stroke-width:2}
.whynan path.onset{stroke:var(--amber);stroke-dasharray:4 4}
.whynan text.onset{fill:var(--amber)}
.whynan .canvas{fill:var(--rule)}
.whynan .box path{stroke:#18b8e0;stroke-width:1.5}
.whynan .guilty path{stroke:#ff2d3a;stroke-width:5}
.whynan .rows{font-size:.8rem}
.whynan .long{max-height:32rem;overflow-y:auto}
.whynan .rows div{display:grid;grid-template-columns:35% 1fr 4.6rem;gap:.5rem;align-items:center}
.whynan .rows span:last-child{text-align:right}
.whynan .track{position:relative;align-self:stretch;background:linear-gradient(90deg,
#0000 var(--from),var(--band) var(--from) var(--to),#0000 var(--to))}
.whynan .track i{position:absolute;top:calc(50% - 3px);height:6px;min-width:3px;
background:var(--blue)}
.whynan .breaks{color:var(--red)}
.whynan .breaks i{background:var(--red)}
.whynan .table{overflow-x:auto}
.whynan table{border-collapse:collapse;font-size:.9rem;overflow-wrap:normal}
.whynan th,.whynan td{border-bottom:1px solid var(--rule);padding:.2rem .9rem .2rem 0;
text-align:left}
.whynan .number{text-align:right;font-variant-numeric:tabular-nums}
@media(max-width:34rem){.whynan{padding:.6rem}.whynan dl{display:block}
.whynan dd{margin-bottom:.4rem}.whynan .symptom{margin-left:0}}
)";

}  // namespace whynan::report
