#include "scan/configs.h"

namespace whynan::scan {

bool is_config(const Input&) { return false; }
Config scan_config(const Input&, Results&) { return {}; }
void check_against_data(const Input&, const Config&, const std::vector<DataFile>&, Results&) {}
void repair_config(const Input&, const Config&, const std::vector<DataFile>&, const Relocate&,
                   const repair::ChangeLog&, io::Sink&) {}

}  // namespace whynan::scan
