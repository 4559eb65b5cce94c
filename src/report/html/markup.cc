#include "report/html/markup.h"

#include <fmt/core.h>

#include "report/text.h"

namespace whynan::report {

std::string escaped(std::string_view text) {
  std::string safe;
  for (const char letter : printable(text)) {
    if (std::string_view("<>&\"'").find(letter) == std::string_view::npos) {
      safe += letter;
    } else {
      safe += fmt::format("&#{};", static_cast<int>(letter));
    }
  }
  return safe;
}

std::string prose(std::string_view text) {
  std::string html;
  while (!text.empty()) {
    const std::size_t mark = text.find_first_of("`\n");
    html += escaped(text.substr(0, mark));
    if (mark == std::string_view::npos) break;
    const std::size_t end = text[mark] == '`' ? text.find('`', mark + 1) : std::string_view::npos;
    if (end == std::string_view::npos) {
      html += text[mark] == '`' ? "`" : "<br>";
      text.remove_prefix(mark + 1);
    } else {
      html += fmt::format("<code>{}</code>", escaped(text.substr(mark + 1, end - mark - 1)));
      text.remove_prefix(end + 1);
    }
  }
  return html;
}

}  // namespace whynan::report
