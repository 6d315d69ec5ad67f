package apply

import (
	"context"
	"fmt"

	"shunt/agent/l3/plan"
	"shunt/agent/linux/iptables"
	"shunt/agent/linux/netns"
	"shunt/agent/model"
)

// helperFacts finds the router's conntrack helpers that the kernel lacks. The API takes such names, and one rule that is
// refused would keep all the router's others from being written.
func (r *Router) helperFacts(ctx context.Context, want *model.Router, facts *plan.Facts) error {
	facts.MissingHelpers = map[plan.HelperUse]bool{}
	for _, helper := range want.Services.Helpers {
		for _, family := range r.node.Families {
			use := plan.HelperUse{HelperModule: helper.HelperModule, Family: family}
			// One that is missing is tried again at each check, since its module may have been installed.
			if _, found := r.node.helpers.Load(use); found || helper.Check() != nil || facts.MissingHelpers[use] {
				continue
			}
			if tryRawRule(ctx, family, plan.HelperRule(use.HelperModule, 1)) == nil {
				r.node.helpers.Store(use, true)
				continue
			}
			if err := tryRawRule(ctx, family, "-j CT --notrack"); err != nil {
				return fmt.Errorf("try the conntrack helper %s: %w", helper.Name, err)
			}
			facts.MissingHelpers[use] = true
		}
	}
	return nil
}

// tryRawRule writes a rule in a namespace that ends at once.
func tryRawRule(ctx context.Context, family model.Family, rule string) error {
	return netns.DoInScratch(func() error {
		return iptables.Restore(ctx, netns.Current, family, "*raw\n-A PREROUTING "+rule+"\nCOMMIT\n")
	})
}
